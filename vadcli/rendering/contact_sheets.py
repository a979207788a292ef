"""Contact sheets: the most anomalous stills, and samples with their reconstructions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from vadcli.arrays import Array
from vadcli.files import SIGNATURE, replace_file_atomically
from vadcli.rendering.overlay import ALARM_COLOR, TEXT_COLOR, draw_text
from vadcli.results.tables import Still
from vadcli.video.images import estimate_white_level, open_image, to_pixels

_TILE_SIZE, _CAPTION_HEIGHT = 144, 36
_COLUMN_COUNT, _MAX_TILES = 8, 40
_BACKGROUND_LEVEL = 24


def write_contact_sheet(
    path: Path, image_directory: Path, stills: Sequence[Still], threshold: float
) -> None:
    top_stills = sorted(stills, key=lambda still: -still.score)[:_MAX_TILES]
    white_level = estimate_white_level([image_directory / still.file for still in top_stills])
    tiles = []
    for still in top_stills:
        with open_image(image_directory / still.file) as source:
            image = Image.fromarray(to_pixels(source, white_level)).convert("RGB")
        tile = np.full((_TILE_SIZE + _CAPTION_HEIGHT, _TILE_SIZE, 3), _BACKGROUND_LEVEL, np.uint8)
        image = ImageOps.pad(image, (_TILE_SIZE - 8,) * 2, color=(_BACKGROUND_LEVEL,) * 3)
        tile[4 : _TILE_SIZE - 4, 4:-4] = np.asarray(image)
        color = ALARM_COLOR if still.score >= threshold else TEXT_COLOR
        draw_text(tile, f"{still.score:.2f}", 4, _TILE_SIZE + 10, 13, color)
        draw_text(tile, still.file.encode(errors="replace").decode()[-19:], 4, _TILE_SIZE + 26, 11)
        tiles.append(tile)
    Image.fromarray(_arrange_tiles(tiles, _COLUMN_COUNT)).save(path, quality=90)


def write_reconstructions(path: Path, samples: Array, reconstructions: Array) -> None:
    """Write a PNG of each sample with its reconstruction to the right. Both are NCHW, 0 to 255."""
    pairs = np.concatenate([samples, reconstructions], 3).clip(0, 255).astype(np.uint8)
    pairs = np.pad(pairs, ((0, 0), (0, 0), (2, 2), (2, 2)), constant_values=255)
    sheet = _arrange_tiles(list(pairs.transpose(0, 2, 3, 1)), 4).repeat(3, 0).repeat(3, 1).squeeze()
    metadata = PngInfo()
    metadata.add_text("Software", SIGNATURE)
    with replace_file_atomically(path) as temporary_path:
        Image.fromarray(sheet).save(temporary_path, pnginfo=metadata)


def _arrange_tiles(tiles: list[Array], max_columns: int) -> Array:
    column_count = min(max_columns, len(tiles))
    tiles = tiles + [np.full_like(tiles[0], _BACKGROUND_LEVEL)] * (-len(tiles) % column_count)
    starts = range(0, len(tiles), column_count)
    return np.vstack([np.hstack(tiles[start : start + column_count]) for start in starts])
