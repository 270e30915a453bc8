"""Synthetic images and archives."""

import io
import json
import tarfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image


def make_image_bytes(seed_name, size=6, image_format="PNG"):
    """Encode an image of noise that is determined by `seed_name`."""
    rng = np.random.default_rng(zlib.crc32(str(seed_name).encode()))
    buffer = io.BytesIO()
    Image.fromarray(rng.integers(256, size=(size, size, 3), dtype=np.uint8)).save(buffer, image_format)
    return buffer.getvalue()


def write_images(root, relative_paths):
    for relative_path in relative_paths:
        path = Path(root, relative_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(make_image_bytes(relative_path))


def write_class_directories(root, class_names, images_per_class=10):
    write_images(root, [f"{name}/{index}.png" for name in class_names for index in range(images_per_class)])


def make_tar_bytes(members):
    """Build a gzipped archive. Each member's value is its content, or the target of a symbolic link as a string."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
            else:
                member.type = tarfile.SYMTYPE
                member.linkname = content
                archive.addfile(member)
    return buffer.getvalue()


def read_tree(directory):
    """Return the content of every file under `directory`, by relative path."""
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def truncate_file(path, byte_count):
    Path(path).write_bytes(Path(path).read_bytes()[:byte_count])


def edit_json(path, edit):
    content = json.loads(Path(path).read_text())
    edit(content)
    Path(path).write_text(json.dumps(content))
