"""Writes a model that llama.cpp can run, with random weights. Usage: tiny_llama.py FILE"""

import sys

import gguf
import numpy

WIDTH, HIDDEN = 256, 2048
tokens = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256)]
kinds = [gguf.TokenType.UNKNOWN] + [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.BYTE] * 256

writer = gguf.GGUFWriter(sys.argv[1], "llama")
writer.add_context_length(512)
writer.add_embedding_length(WIDTH)
writer.add_feed_forward_length(HIDDEN)
writer.add_block_count(1)
writer.add_head_count(4)
writer.add_layer_norm_rms_eps(1e-5)
writer.add_tokenizer_model("llama")
writer.add_token_list(tokens)
writer.add_token_scores([0.0] * len(tokens))
writer.add_token_types(kinds)

shapes = {
    "token_embd": (len(tokens), WIDTH),
    "blk.0.ffn_gate": (HIDDEN, WIDTH),
    "blk.0.ffn_up": (HIDDEN, WIDTH),
    "blk.0.ffn_down": (WIDTH, HIDDEN),
    **{f"blk.0.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")},
    **{name: (WIDTH,) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")},
}
random = numpy.random.default_rng(0)
for name, shape in shapes.items():
    writer.add_tensor(f"{name}.weight", random.normal(0, 0.02, shape).astype(numpy.float32))

# Every token is A or B, since other bytes need not make valid text.
output = numpy.zeros((len(tokens), WIDTH), numpy.float32)
output[3 + ord("A")], output[3 + ord("B")] = 100, -100
writer.add_tensor("output.weight", output)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
