"""A generate function for slime. Put this file on slime's PYTHONPATH, and do not pass --apply-chat-template.

rollout serve --model Qwen/Qwen3-0.6B --engine later
python train.py --custom-generate-function-path slime_generate.generate --input-key prompt --label-key answer ...
"""

from rollout_client.trainers import Source
from rollout_client.trainers.slime import generate_function

source = Source("http://127.0.0.1:8700", lambda row: {"env": "calculator", "args": {"answer": row["label"]}})
generate = generate_function(source)
