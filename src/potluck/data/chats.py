"""A chat as tokens in the model's template, with the assistant's words and its end token marked for training."""

from potluck.data.columns import Chat
from potluck.data.examples import Example
from potluck.data.prompts import Prompter

_MARK = "potluck7c1e0mark"
_CHARACTERS_A_TOKEN = 32  # more than any text averages, so a chat can be cut before it is tokenised


class Chats:
    def __init__(self, prompter: Prompter, most_tokens: int) -> None:
        self._prompter = prompter
        self._most_tokens = most_tokens
        self.end_tokens: set[int] = set()  # that the answers so far have ended with

    def encode(self, chat: Chat) -> tuple[Example, bool]:
        """The example, and whether it was cut short."""
        prompter = self._prompter
        prompter.ensure_template()
        ending = prompter.tokenizer.eos_token or ""  # the template writes its own
        chat = [one | {"content": one["content"].removesuffix(ending)} for one in chat]
        whole = prompter.render(chat)
        text = whole[: self._most_tokens * _CHARACTERS_A_TOKEN]
        tokens, offsets = prompter.encode_with_offsets(text)
        trained = [False] * len(tokens)
        for turn, message in enumerate(chat):
            if turn == 0 or message["role"] != "assistant" or message.get("weight") == 0:
                continue
            start, stop = self._locate(chat, turn, whole)
            if start >= len(text):
                break
            inside = [
                index for index, (left, right) in enumerate(offsets) if left < stop and max(right, left + 1) > start
            ]
            if not inside:
                continue
            end = inside[-1]
            following = (index for index in range(end + 1, len(tokens)) if text[slice(*offsets[index])].strip())
            closing = next(following, None)
            if closing is not None and tokens[closing] in prompter.marks:
                end = closing
                self.end_tokens.add(tokens[end])
            elif turn == len(chat) - 1 and text == whole and prompter.end_token is not None:
                # This template ends a turn with no token of its own, and a model must learn to stop.
                end += 1
                tokens[end:] = [prompter.end_token]
                trained[end:] = [True]
            trained[inside[0] : end + 1] = [True] * (end + 1 - inside[0])
        most = self._most_tokens
        return Example.of(tokens[:most], trained[:most]), text != whole or any(trained[most:])

    def _locate(self, chat: Chat, turn: int, whole: str) -> tuple[int, int]:
        """Where a message is in the whole text. Templates rewrite messages, so this puts a mark in its place."""
        marked = self._prompter.render([*chat[:turn], {"role": "assistant", "content": _MARK}, *chat[turn + 1 :]])
        before, found, after = marked.partition(_MARK)
        if not found:
            return 0, 0
        start = _shared(before, whole)
        stop = len(whole) - _shared(after[::-1], whole[start:][::-1])
        # What the template puts between its cue and the words, such as an empty thought, is the model's to write.
        cue = self._prompter.render(chat[:turn], cue=True)
        return min(start, len(cue)) if whole.startswith(cue) else start, stop


def _shared(part: str, whole: str) -> int:
    """The length of their common start."""
    if whole.startswith(part):
        return len(part)
    return next((index for index, pair in enumerate(zip(part, whole, strict=False)) if pair[0] != pair[1]), len(whole))
