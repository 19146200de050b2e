"""The ways in which the `anfora` command reads tables, images and large arrays."""

import io
import json
import resource
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from test_cli import anfora, in_a_new_folder, metrics  # noqa: F401

RANDOM = np.random.default_rng(0)
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def write(name, contents):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)


def outputs(*arguments):
    anfora("run", *arguments, "--outputs out.npz")
    return next(iter(np.load("out.npz").values()))


def picture(height, width, mode="RGB"):
    """Smooth, so that decoders and filters differ by rounding alone."""
    coarse = Image.fromarray(RANDOM.integers(0, 256, (3, 3, 4), np.uint8))
    bands = [band.resize((width, height), Image.BICUBIC) for band in coarse.split()]
    return (
        Image.merge("RGBA", bands).convert(mode)
        if "A" in mode
        else Image.merge("RGB", bands[:3]).convert(mode)
    )


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


LINEAR = "weight w: f32[3, 3] = normal(0, 1);  fn main(x: f32[n, 3]) { x @ w }"
TABLE = [
    ["a", "b", "c", "kind"],
    *([row, row % 4, 7 - row, ["café", "cat", "dog"][row % 3]] for row in range(9)),
]


def table(name, columns=range(4), rows=TABLE):
    write(name, "\n".join(",".join(str(row[column]) for column in columns) for row in rows))


def test_columns_and_classes_keep_their_meaning_after_training():
    write("m.anf", LINEAR)
    table("clean.csv")
    table("reversed.csv", [3, 2, 1, 0])
    table("bare.csv", rows=TABLE[1:])
    table("inputs.csv", [2, 0, 1])
    anfora("train m.anf --data clean.csv --validation clean.csv --out run")
    for data in ("reversed.csv --features a,b,c --validation clean.csv", "clean.csv --validation bare.csv"):
        anfora("train m.anf --out other --overwrite --data", data)
        assert metrics("other") == metrics()

    trained = "m.anf --weights run/weights.safetensors"
    expected = outputs(trained, "--inputs clean.csv --target kind")
    for name in ("reversed.csv", "bare.csv", "inputs.csv"):
        np.testing.assert_array_equal(outputs(trained, "--inputs", name), expected)
    table("short.csv", [0, 1, 3])
    assert "no column `c`" in anfora("run", trained, "--inputs short.csv --outputs out.npz", code=1)

    # More training, on rows that lack the first class.
    table("more.csv", [1, 3, 0, 2], [row for row in TABLE if row[3] != "café"])
    anfora("train", trained, "--data more.csv --out more")
    layout = json.loads(Path("more/layout.json").read_text())
    assert (layout["features"], layout["classes"]) == (["a", "b", "c"], ["café", "cat", "dog"])


def test_spare_columns_and_slips_in_class_names():
    write("m.anf", LINEAR)
    table("clean.csv")
    anfora("train m.anf --data clean.csv --out run")
    clean = Path("clean.csv").read_text()
    write("accents.csv", clean.replace("café", unicodedata.normalize("NFD", "café"), 1))
    write("notes.csv", clean.replace("\n", ",seen\n") + ",seen")
    for data in ("accents.csv", "notes.csv --target kind"):
        anfora("train m.anf --out other --overwrite --data", data)
        assert metrics("other") == metrics()
    assert "name it with --target, from a, b, c, kind, seen" in anfora(
        "train m.anf --data notes.csv --out no", code=1
    )
    write("slip.csv", clean.replace("dog", "dog.", 1))
    complaint = anfora("train m.anf --data slip.csv --out no", code=1)
    assert '"dog.", has 1 of 9 examples, starting at slip.csv, row 4' in complaint


def test_images_are_prepared_as_pillow_prepares_them():
    turned = Image.Exif()
    turned[0x0112] = 6
    files = [
        encoded(picture(36, 72)),
        encoded(picture(64, 36), "JPEG", quality=95, subsampling=0, exif=turned),
        encoded(picture(24, 32), "JPEG", quality=95, subsampling=0, progressive=True),
        encoded(picture(24, 32, "CMYK"), "JPEG", quality=95),
        encoded(picture(6, 8, "L")),
        encoded(picture(24, 32, "P")),
        encoded(picture(24, 32, "RGBA")),
        encoded(picture(24, 32, "LA")),
        encoded(picture(48, 32), "BMP"),
        encoded(picture(24, 32), "WEBP", lossless=True),
    ]
    for at, file in enumerate(files):
        write(f"images/{at}.JPG", file)

    def expected(resize, mode="RGB"):
        upright = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA") for file in files]
        opaque = [Image.alpha_composite(Image.new("RGBA", one.size, "white"), one) for one in upright]
        return np.stack([resize(one.convert(mode), (16, 12), Image.BILINEAR) for one in opaque])

    def seen(kind, *options):
        write("m.anf", f"fn main(x: {kind}) {{ x }}")
        return outputs("m.anf --inputs images", *options)

    colour = seen("f32[n, 3, 12, 16]").transpose(0, 2, 3, 1)
    np.testing.assert_allclose((colour * STD + MEAN) * 255, expected(ImageOps.fit), atol=4)
    stretched = expected(Image.Image.resize)
    np.testing.assert_allclose(
        seen("i32[n, h, w, 3]", "--image-size 12x16 --image-fit stretch"), stretched, atol=4
    )
    grey = seen("f32[n, 1, 12, 16]", "--image-fit stretch --image-mean 0.5 --image-std 0.25")[:, 0]
    np.testing.assert_allclose((grey / 4 + 0.5) * 255, expected(Image.Image.resize, "L"), atol=4)


def test_a_folder_of_images_trains():
    write("m.anf", "weight w: f32[48, 3] = 0;  fn main(x: f32[n, 48]) { x @ w }")
    for name, colour in {"10": "blue", "2": "red", "9": "green"}.items():
        for at in range(4):
            write(
                f"all/train/{name}/{'deep/' * (at % 2)}{at}.png",
                encoded(Image.new("RGB", (5 + at, 7), colour)),
            )
    write("all/val/10/0.png", encoded(Image.new("RGB", (9, 9), "blue")))
    for stray in (".DS_Store", "2/._0.png", "2/notes.txt", ".ipynb_checkpoints/0.png"):
        write(f"all/train/{stray}", "stray")
    Path("all/train/2/loop").symlink_to("..")

    said = anfora("train m.anf --data all/train --validation all/val --steps 5 --image-std 2 --out run")
    assert "12 rows" in said
    assert "notes.txt" in said
    assert json.loads(Path("run/classes.json").read_text()) == ["2", "9", "10"]
    assert metrics()[-1]["validation_accuracy"] == 1
    trained = "m.anf --weights run/weights.safetensors --inputs all/val/10/0.png"
    np.testing.assert_array_equal(outputs(trained), outputs(trained, "--image-std 2"))
    assert "give all/train" in anfora("train m.anf --data all --out no", code=1)

    write("all/train/9/cut.jpg", encoded(picture(64, 64), "JPEG")[:-100])
    write("all/train/9/cut.png", encoded(picture(64, 64))[:-100])
    write("all/train/9/page.jpg", "<html>")
    complaint = anfora("train m.anf --data all/train --out no", code=1)
    for part in (
        "3 images",
        "cut.jpg: it is truncated",
        "cut.png: it is damaged",
        "page.jpg: it is not a JPEG",
    ):
        assert part in complaint
    assert not Path("no").exists()


def test_rows_without_values_are_refused():
    write("m.anf", LINEAR)
    np.savez("data.npz", np.empty((1 << 40, 0)), np.empty((1 << 40, 0)))
    assert "it has no rows" in anfora("train m.anf --data data.npz --out run", code=1)


def test_arrays_need_not_fit_in_memory():
    rows, width = 1 << 15, 1 << 13
    write(
        "m.anf", f"weight e: f32[4, 2] = 0;  fn main(x: i32[n, {width}]) {{ gather(e, amax(x, axes=[1])) }}"
    )
    Path("data").mkdir()
    np.lib.format.open_memmap("data/x.npy", "w+", np.int32, (rows, width))[-1, 0] = 9
    np.save("data/y.npy", np.arange(rows) % 2)
    command = "-m anfora train m.anf --data data --threads 1 --out run"
    result = subprocess.run(
        [sys.executable, *command.split()],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 29, 1 << 29)),
        capture_output=True,
        text=True,
    )
    assert f"data, row {rows - 1}: index 9 is outside 0 to 3" in result.stderr
