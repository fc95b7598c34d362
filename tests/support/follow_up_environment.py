"""A multi-turn environment without tools, for tests on real weights."""


class FollowUpEnvironment:
    """Asks for more free text, whose logprobs are more sensitive to a change of context than those of a tool call."""

    def respond(self, message):
        return "Now name something else, and describe it."
