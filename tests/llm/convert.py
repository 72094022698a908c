"""`convert.py [--vocabulary] CONVERTER FOLDER...` runs llama.cpp's converter, to write FOLDER.gguf.

A vision tower goes to mmproj-FOLDER.gguf.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    vocabulary = sys.argv[1] == "--vocabulary"
    converter, *folders = map(Path, sys.argv[1 + vocabulary :])
    sys.path[:0] = [str(converter), str(converter / "gguf-py")]
    import conversion
    import gguf

    for folder in folders:
        settings = conversion.ModelBase.load_hparams(folder, False)
        kind = conversion.get_model_class(
            conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
        )
        if vocabulary:
            kind(folder, gguf.LlamaFileType.ALL_F32, folder.with_suffix(".gguf"), eager=True).write()
            continue
        kind.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("no_vocab")
        kind.no_mtp = True
        # Gemma's converter cuts the embedding to the tokenizer's size.
        (folder / "tokenizer.json").write_text(f'{{"model": {{"vocab": {[0] * 999}}}, "added_tokens": []}}')
        kind(folder, gguf.LlamaFileType.ALL_F32, folder.with_suffix(".gguf"), eager=True).write()
        (folder / "tokenizer.json").unlink()
        if (folder / "preprocessor_config.json").exists():
            mmproj = conversion.ModelType.MMPROJ
            name = conversion.get_model_architecture(settings, mmproj)
            target = folder.with_name(f"mmproj-{folder.name}.gguf")
            tower = conversion.get_model_class(name, mmproj=True)
            tower(folder, gguf.LlamaFileType.ALL_F32, target, eager=True).write()
