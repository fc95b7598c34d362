"""A forward pass that computes each distinct prefix once. Most tokens of a batch are in prompts that its rows share."""

import torch
from transformers import PreTrainedModel

from rollout_client import Arrays

NO_PARENT = -1


def compute_trained_logits(model: PreTrainedModel, arrays: Arrays[torch.Tensor]) -> torch.Tensor:
    """Return the logits of `model` that predict the trained tokens of `arrays`, in row-major order.

    The rows are merged into a prefix tree, whose nodes form one input sequence with a tree attention mask.
    """
    node_indices: dict[tuple[int, int], int] = {}  # Maps (parent node index, token id) to a node index.
    predicting_nodes = []  # For each trained token, the node of the token before it.
    lengths = arrays.attention_mask.sum(1)
    for token_ids, loss_mask, length in zip(arrays.token_ids, arrays.loss_mask, lengths, strict=True):
        input_ids = token_ids[: length - 1].tolist()
        target_mask = loss_mask[1:length].tolist()
        node = NO_PARENT
        for token_id, next_is_trained in zip(input_ids, target_mask, strict=True):
            node = node_indices.setdefault((node, token_id), len(node_indices))
            if next_is_trained:
                predicting_nodes.append(node)

    attention_mask = torch.eye(len(node_indices), dtype=torch.bool)  # A node attends to itself and to its ancestors.
    for (parent, _), node in node_indices.items():
        if parent != NO_PARENT:
            attention_mask[node] |= attention_mask[parent]
    unique_nodes, inverse_indices = torch.tensor(predicting_nodes, device=model.device).unique(return_inverse=True)
    output = model(
        input_ids=torch.tensor([[token_id for _, token_id in node_indices]], device=model.device),
        position_ids=attention_mask.sum(1)[None].to(model.device) - 1,
        attention_mask=attention_mask[None, None].to(model.device),
        logits_to_keep=unique_nodes,
        use_cache=False,
    )
    return output.logits[0, inverse_indices]
