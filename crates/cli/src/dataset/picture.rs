//! One image: from the bytes of its file to the values that a model takes.

use std::fmt;
use std::path::Path;

use anfora::{Error, Port};
use anfora_formats::file;
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

#[cfg(feature = "images")]
use super::decode;

const IMAGENET: ([f32; 3], [f32; 3]) = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]);
const USUAL_SIDE: u16 = 224;
const LONGEST_SIDE: u16 = 8192;

pub fn is_image(path: &Path) -> bool {
    ["jpg", "jpeg", "jfif", "png", "bmp", "webp"].contains(&file::extension(path).as_str())
}

#[derive(Args, Clone, Default, PartialEq)]
pub struct ImageOptions {
    /// The size of the images, where the model takes any [default: 224]
    #[arg(long, value_name = "N|HxW", value_parser = size)]
    image_size: Option<[u16; 2]>,
    /// How an image of other proportions gets that size [default: crop]
    #[arg(long, value_name = "HOW")]
    image_fit: Option<Fit>,
    /// Subtracted from values of 0 to 1: one, or one for each channel [default: ImageNet's, or 0 for grey]
    #[arg(long, value_name = "X", value_delimiter = ',')]
    image_mean: Vec<f32>,
    /// What they are then divided by [default: ImageNet's, or 1 for grey]
    #[arg(long, value_name = "X", value_delimiter = ',')]
    image_std: Vec<f32>,
}

fn size(text: &str) -> Result<[u16; 2], &'static str> {
    let (height, width) = text.split_once('x').unwrap_or((text, text));
    let side = |text: &str| text.parse().ok().filter(|side| *side > 0).ok_or("expected N or HEIGHTxWIDTH");
    Ok([side(height)?, side(width)?])
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Fit {
    /// Take the largest part of the middle that has the right proportions
    Crop,
    /// Change the proportions
    Stretch,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Preparation {
    /// The height and the width.
    size: [u16; 2],
    fit: Fit,
    /// One for each channel.
    mean: Vec<f32>,
    std: Vec<f32>,
    channels_last: bool,
}

impl Preparation {
    /// What the model leaves open is decided by the options, then by an `earlier` run, then by custom.
    pub fn new(port: &Port, options: &ImageOptions, earlier: Option<&Self>) -> Result<Self, Error> {
        let unfit = |why: &str| Error::Usage(format!("the input `{}` is {}, {why}", port.name, port.ty));
        let asked = options.image_size.map(|size| size.map(usize::from));
        let usual = asked.unwrap_or(earlier.map_or([USUAL_SIDE; 2], |old| old.size).map(usize::from));
        let row: Vec<_> = port.ty.shape.iter().skip(1).map(|dim| dim.size()).collect();
        let (channels, sides, channels_last) = match row[..] {
            [Some(channels @ (1 | 3)), height, width] => (channels, [height, width], false),
            [height, width, Some(channels @ (1 | 3))] => (channels, [height, width], true),
            [None, height, width] => (3, [height, width], false),
            [height, width] => (1, [height, width], false),
            [Some(count)] => {
                let side = if count.isqrt().pow(2) == count { count } else { count / 3 }.isqrt();
                let [height, width] = asked.or(earlier.map(|_| usual)).unwrap_or([side; 2]);
                let channels = [1, 3].into_iter().find(|channels| channels * height * width == count);
                let channels = channels.ok_or_else(|| unfit("so give the --image-size that fills it"))?;
                (channels, [Some(height), Some(width)], false)
            }
            _ => {
                return Err(unfit(
                    "but images make [batch, 1 or 3, height, width], or the same with channels last",
                ));
            }
        };
        let size = [0, 1].map(|axis| sides[axis].unwrap_or(usual[axis]));
        if asked.is_some_and(|asked| asked != size) {
            return Err(unfit("which has another size than --image-size"));
        }
        let [Ok(height @ 1..=LONGEST_SIDE), Ok(width @ 1..=LONGEST_SIDE)] = size.map(u16::try_from) else {
            return Err(unfit(&format!(
                "but an image is given sides of 1 to {LONGEST_SIDE}, and not {size:?}"
            )));
        };

        let earlier = earlier.filter(|old| old.mean.len() == channels && old.std.len() == channels);
        let (mean, std) = match earlier {
            Some(old) => (&old.mean[..], &old.std[..]),
            // A model that takes integers scales them itself.
            None if !port.ty.dtype.is_float() => (&[0.0][..], &[1.0 / 255.0][..]),
            None if channels == 3 => (&IMAGENET.0[..], &IMAGENET.1[..]),
            None => (&[0.0][..], &[1.0][..]),
        };
        let per_channel = |flag: &str, given: &[f32], usual: &[f32], above: f32| {
            let values = if given.is_empty() { usual } else { given };
            let is_valid = [1, channels].contains(&values.len())
                && values.iter().all(|&value| value.is_finite() && value > above);
            let kind = if above == 0.0 { "positive number" } else { "number" };
            let why = format!("--image-{flag} takes one {kind}, or one for each of the {channels} channels");
            is_valid.then(|| values.iter().copied().cycle().take(channels).collect()).ok_or(Error::Usage(why))
        };
        Ok(Self {
            size: [height, width],
            fit: options.image_fit.or(earlier.map(|old| old.fit)).unwrap_or(Fit::Crop),
            mean: per_channel("mean", &options.image_mean, mean, f32::NEG_INFINITY)?,
            std: per_channel("std", &options.image_std, std, 0.0)?,
            channels_last,
        })
    }

    /// The shape of one image as an input with this many axes takes it.
    pub fn shape(&self, rank: usize) -> Vec<usize> {
        let ([height, width], channels) = (self.size.map(usize::from), self.mean.len());
        match rank {
            3 => vec![height, width],
            4 if self.channels_last => vec![height, width, channels],
            4 => vec![channels, height, width],
            _ => vec![channels * height * width],
        }
    }

    /// The upright image at the right size, with a byte for each channel of each pixel.
    pub fn pixels(&self, file: &[u8]) -> Result<Vec<u8>, String> {
        let pixels = decode::rgb(file, self.size.map(u32::from), self.fit == Fit::Crop)?;
        // The weights of ITU-R 601, as in Pillow.
        let grey = |rgb: &[u8]| {
            ((299 * u32::from(rgb[0]) + 587 * u32::from(rgb[1]) + 114 * u32::from(rgb[2]) + 500) / 1000) as u8
        };
        Ok(if self.mean.len() == 1 { pixels.chunks_exact(3).map(grey).collect() } else { pixels })
    }

    /// Fills `values` from what `pixels` gave.
    pub fn normalise(&self, pixels: &[u8], values: &mut [f32]) {
        let channels = self.mean.len();
        for (channel, (mean, std)) in self.mean.iter().zip(&self.std).enumerate() {
            let (offset, scale) = (f64::from(*mean) * 255.0, f64::from(std * 255.0));
            let levels: [f32; 256] = std::array::from_fn(|level| ((level as f64 - offset) / scale) as f32);
            let (first, step) =
                if self.channels_last { (channel, channels) } else { (channel * pixels.len() / channels, 1) };
            for (value, pixel) in values[first..].iter_mut().step_by(step).zip(pixels.chunks_exact(channels))
            {
                *value = levels[usize::from(pixel[channel])];
            }
        }
    }
}

impl fmt::Display for Preparation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([height, width], Self { mean, std, .. }) = (self.size, self);
        let how = if self.fit == Fit::Crop { "cropped and scaled" } else { "stretched" };
        write!(f, "images are {how} to {height}x{width}, and normalised by mean {mean:?} and std {std:?}")
    }
}

#[cfg(not(feature = "images"))]
mod decode {
    pub fn rgb(_: &[u8], _: [u32; 2], _: bool) -> Result<Vec<u8>, String> {
        Err(crate::left_out("images"))
    }
}
