//! The one place that calls the `image` library, which a build may leave out.

use std::io::Cursor;

use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};

/// The decoded bytes of the largest image: over 170 megapixels in colour.
const LARGEST: u64 = 512 << 20;

/// The upright image at this size, with three bytes for each pixel.
pub fn rgb(file: &[u8], [height, width]: [u32; 2], crops: bool) -> Result<Vec<u8>, String> {
    let mut image = decode(file)?;
    if crops {
        let part =
            |whole: u32, other: u32, ratio: f64| ((f64::from(other) * ratio).round() as u32).clamp(1, whole);
        let ratio = f64::from(width) / f64::from(height);
        let (w, h) = (image.width(), image.height());
        let (kept_w, kept_h) = (part(w, h, ratio), part(h, w, 1.0 / ratio));
        image = image.crop_imm((w - kept_w) / 2, (h - kept_h) / 2, kept_w, kept_h);
    }
    Ok(DynamicImage::from(opaque(image)).resize_exact(width, height, FilterType::Triangle).into_bytes())
}

fn decode(file: &[u8]) -> Result<DynamicImage, String> {
    // The format is told by content, since many a `.jpg` is a PNG or a WebP.
    let format = image::guess_format(file).ok().filter(ImageFormat::reading_enabled);
    let format = format.ok_or("it is not a JPEG, PNG, BMP or WebP image")?;
    if format == ImageFormat::Jpeg && !is_whole_jpeg(file) {
        return Err("it is truncated".into());
    }
    let damaged = |why| format!("it is damaged ({why})");
    let mut decoder = ImageReader::with_format(Cursor::new(file), format).into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    if !(1..=LARGEST).contains(&decoder.total_bytes()) {
        return Err(format!("its size of {height}x{width} is not supported"));
    }
    // Memory for several copies: the image is decoded, rotated, converted and resized.
    anfora::engine::require_room(16 * width as usize * height as usize, "decoding it")?;
    let orientation = decoder.orientation().map_err(damaged)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// Whether an end marker follows the image's scan. The decoder would fill a missing part with grey.
fn is_whole_jpeg(file: &[u8]) -> bool {
    // The segments before the scan are skipped, since a thumbnail in them has markers of its own.
    let mut rest = file.get(2..).unwrap_or_default();
    loop {
        rest = match rest {
            [] => return false,
            [0xff, 0xda, scan @ ..] => return scan.windows(2).any(|pair| pair == [0xff, 0xd9]),
            [0xff, 0xc0..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, later @ ..] => later,
        };
    }
}

/// The image on a white ground, as a viewer shows it. The colour of a transparent pixel is arbitrary.
fn opaque(image: DynamicImage) -> RgbImage {
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        [red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8).into()
    })
}
