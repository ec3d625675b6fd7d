"""What the Responses and Messages APIs share: a reply is a row of blocks, each started, grown and stopped."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from llamacore import Completion, Reasoning, Text, Token, ToolCallDelta
from llamacore.server.body import Json
from llamacore.server.exchange import Emit
from llamacore.server.runner import Piece, Reply, run
from llamacore.server.service import Service


@dataclass
class Block:
    """A stretch of reasoning or of text, or one call. Its first piece tells which."""

    index: int
    first: Piece
    texts: list[str] = field(default_factory=list)
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def takes(self, piece: Piece) -> bool:
        return type(piece) is type(self.first) and not (isinstance(piece, ToolCallDelta) and piece.id)


class Writer(ABC):
    """Spells one reply. It is told the same whether or not the events that it returns are sent."""

    def __init__(self) -> None:
        self.reasoning_tokens = 0

    @abstractmethod
    def opening(self, prompt_tokens: int) -> list[Json]: ...

    @abstractmethod
    def start(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def delta(self, block: Block, text: str, tokens: list[Token]) -> Json: ...

    @abstractmethod
    def stop(self, block: Block) -> list[Json]: ...

    async def write(
        self, service: Service, messages: list[Json], options: Json, emit: Emit | None
    ) -> Completion:
        """Generates the reply, up to the end of its last block. An empty reply has one empty text."""

        async def send(*events: Json) -> None:
            if emit:
                await emit(*events)

        async def listen(index: int, reply: Reply) -> None:
            await send(*self.opening(reply.prompt_tokens))
            block = None
            async for piece, tokens in reply:
                if piece is None:
                    continue
                if block is None or not block.takes(piece):
                    await send(*self.stop(block) if block else ())
                    block = Block(block.index + 1 if block else 0, piece)
                    await send(*self.start(block))
                if isinstance(piece, Reasoning):
                    self.reasoning_tokens += len(tokens)
                if text := piece.arguments if isinstance(piece, ToolCallDelta) else piece.text:
                    block.texts.append(text)
                    await send(self.delta(block, text, tokens))
            if block is None:
                block = Block(0, Text(""))
                await send(*self.start(block))
            if isinstance(block.first, ToolCallDelta):
                block.is_cut = reply.result.tool_calls[-1].arguments is None
            else:
                block.is_cut = reply.result.finish_reason == "length"
            await send(*self.stop(block))

        [result] = await run(service, [messages], options, listen=listen)
        return result
