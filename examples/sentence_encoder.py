"""Capture a sentence encoder, export it for this CPU, and serve it over HTTP.

    python examples/sentence_encoder.py export build/encoder [model]
    python examples/sentence_encoder.py serve build/encoder [port]
    curl localhost:8000 -d '["Bread needs time.", "The dough rises overnight."]'

The server needs only the folder, torch and tokenizers.
"""

import json
import runpy
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import tokenizers
import torch
from torch import Tensor, nn

MOST_SENTENCES, MOST_TOKENS = 64, 256


class SentenceEncoder(nn.Module):
    """Gives each sentence the mean of its tokens' states, scaled to a length of one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        states = self.model(ids, attention_mask=mask).last_hidden_state
        return nn.functional.normalize((states * mask[..., None]).sum(1))


def export(folder: str, name: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    import transformers  # noqa: PLC0415  (the server needs neither)

    import triweld as tw  # noqa: PLC0415

    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    encoder = SentenceEncoder(transformers.AutoModel.from_pretrained(name))
    example, axes = torch.ones(2, 8, dtype=torch.long), {0: "batch", 1: "length"}
    program = tw.capture(encoder, example, example, sizes={"ids": axes, "mask": axes})
    sizes = {"batch": MOST_SENTENCES, "length": MOST_TOKENS}
    tw.export(program, f"{folder}/encoder.py", sizes=sizes, target="cpu")


def server(folder: str, port: str = "8000") -> ThreadingHTTPServer:
    encode = runpy.run_path(f"{folder}/encoder.py")["forward"]
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.enable_truncation(MOST_TOKENS)
    tokenizer.enable_padding()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            try:
                sentences = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                rows = tokenizer.encode_batch(sentences)
                ids = torch.tensor([row.ids for row in rows])
                vectors = encode(ids, torch.tensor([row.attention_mask for row in rows]))
            except (TypeError, ValueError) as error:
                self.send_error(400, explain=str(error))
                return
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(vectors.tolist()).encode())

    return ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["export", folder, *name]:
            export(folder, *name)
        case ["serve", folder, *port]:
            server(folder, *port).serve_forever()
        case _:
            sys.exit(__doc__)
