//! Examples from a folder of images, which has a folder for each class.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, thread};

use anfora::{DType, Error, Tensor};
use anfora_formats::table::folded;
use indicatif::{ProgressBar, ProgressFinish};

use super::picture::{Preparation, is_image};
use super::table::only_input;
use super::{Column, ColumnSource, Dataset, Reading, Wanted, abridged};
use crate::fault;

/// The bytes of prepared images that stay in memory. The others are decoded for each batch.
const HELD: usize = 512 << 20;
/// How many broken images one message names.
const NAMED: usize = 10;

pub struct Images {
    preparation: Preparation,
    examples: Vec<ImageFile>,
}

struct ImageFile {
    path: PathBuf,
    /// Of the file.
    checksum: u32,
    pixels: Option<Vec<u8>>,
}

impl Images {
    /// Decodes every image, so that a broken one is found before the first step.
    fn new(folder: &Path, paths: Vec<PathBuf>, preparation: Preparation, held: usize) -> Result<Self, Error> {
        let held = held / preparation.shape(2)[0];
        let bar = ProgressBar::new(paths.len() as u64).with_finish(ProgressFinish::AndClear);
        let outcomes = in_parallel(paths.len(), |row| {
            bar.inc(1);
            let (checksum, pixels) = load(&paths[row], &preparation)?;
            Ok(ImageFile { path: paths[row].clone(), checksum, pixels: (row < held).then_some(pixels) })
        });
        let faults: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
        if faults.len() > 1 {
            let list: String = faults.iter().take(NAMED).map(|why| format!("\n  {why}")).collect();
            let more = if faults.len() > NAMED { "\n  ..." } else { "" };
            return Err(fault(
                folder.display(),
                format!("{} images cannot be read:{list}{more}", faults.len()),
            ));
        }
        Ok(Self { examples: outcomes.into_iter().collect::<Result<_, Error>>()?, preparation })
    }

    pub fn path(&self, row: usize) -> &Path {
        &self.examples[row].path
    }

    /// A matrix with the values of an image in each row.
    pub fn batch(&self, rows: &[usize]) -> Result<Tensor, Error> {
        let images = || rows.iter().map(|&row| &self.examples[row]);
        let absent: Vec<_> = images().filter(|image| image.pixels.is_none()).collect();
        let decoded = in_parallel(absent.len(), |at| match load(&absent[at].path, &self.preparation)? {
            (checksum, pixels) if checksum == absent[at].checksum => Ok(pixels),
            _ => Err(fault(absent[at].path.display(), "it has changed since the run started")),
        });
        let decoded = decoded.into_iter().collect::<Result<Vec<_>, _>>()?;
        let mut decoded = decoded.iter();
        let pixels = images().filter_map(|image| image.pixels.as_ref().or_else(|| decoded.next()));

        let width = self.preparation.shape(2)[0];
        let mut batch = Tensor::zeros(DType::F32, &[rows.len(), width])?;
        for (values, pixels) in batch.as_mut_slice().unwrap_or_default().chunks_exact_mut(width).zip(pixels) {
            self.preparation.normalise(pixels, values);
        }
        Ok(batch)
    }

    pub fn add_to(&self, sum: &mut crc32fast::Hasher, rows: &[usize]) {
        sum.update(serde_json::to_string(&self.preparation).unwrap_or_default().as_bytes());
        rows.iter().for_each(|&row| sum.update(&self.examples[row].checksum.to_le_bytes()));
    }
}

fn load(path: &Path, preparation: &Preparation) -> Result<(u32, Vec<u8>), Error> {
    let file = fs::read(path).map_err(|why| fault(path.display(), format!("cannot read it: {why}")))?;
    Ok((crc32fast::hash(&file), preparation.pixels(&file).map_err(|why| fault(path.display(), why))?))
}

/// `work(0)` to `work(count - 1)`, in order.
fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let share = || -> Vec<_> {
        let claimed = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        claimed.take_while(|&at| at < count).map(|at| (at, work(at))).collect()
    };
    let threads =
        if count > 1 { thread::available_parallelism().map_or(1, usize::from).min(count) } else { 1 };
    let mut done = thread::scope(|scope| {
        let others: Vec<_> =
            (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, share)).collect();
        let mut done = share();
        for other in others {
            done.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        done
    });
    done.sort_unstable_by_key(|(at, _)| *at);
    done.into_iter().map(|(_, result)| result).collect()
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// What a folder holds, in order, apart from what systems and editors leave in it.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let all = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut all: Vec<_> = all.map_err(|why| fault(folder.display(), format!("cannot read it: {why}")))?;
    all.retain(|path: &PathBuf| {
        let name = name_of(path);
        !name.starts_with('.') && !["__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini"].contains(&&*name)
    });
    all.sort();
    Ok(all)
}

/// Adds the files at or below `path`. `above` holds the folders on the way, to which a link may lead back.
fn add_files(path: &Path, above: &[PathBuf], files: &mut Vec<PathBuf>) -> Result<(), Error> {
    if !path.is_dir() {
        files.push(path.into());
    } else if let Some(real) = path.canonicalize().ok().filter(|real| !above.contains(real)) {
        let above = [above, &[real]].concat();
        entries(path)?.iter().try_for_each(|entry| add_files(entry, &above, files))?;
    }
    Ok(())
}

impl Dataset {
    pub(super) fn from_images(path: &Path, wanted: Wanted<'_>, reading: &Reading) -> Result<Self, Error> {
        let port = only_input(path, wanted.inputs, "a folder of images")?;
        let preparation = match wanted.like.and_then(|like| like.layout.images.clone()) {
            Some(same) => same,
            None => Preparation::new(port, &reading.images, reading.earlier.images.as_ref())?,
        };
        let mut files = Vec::new();
        add_files(path, &[], &mut files)?;
        // The folder of a file's class, if it lies in one.
        let class_of = |file: &Path| {
            let mut parts = file.strip_prefix(path).ok()?.parent()?.iter();
            Some(parts.next()?.to_string_lossy().into_owned())
        };
        let (files, skipped): (Vec<_>, Vec<_>) = files
            .into_iter()
            .partition(|file| is_image(file) && (wanted.target.is_none() || class_of(file).is_some()));
        if files.is_empty() {
            let place = if wanted.target.is_some() { " in a folder for each class" } else { "" };
            return Err(fault(
                path.display(),
                format!("expected JPEG, PNG, BMP or WebP images{place}, but found none"),
            ));
        }

        let notes = vec![preparation.to_string()];
        let mut data = Self { path: path.into(), rows: (0..files.len()).collect(), notes, ..Self::default() };
        if let Some(first) = skipped.first() {
            let (count, first) = (skipped.len(), first.display());
            data.notes
                .push(format!("note: skipped {count} files that are not images of a class, such as {first}"));
        }
        let labels = match wanted.target {
            None => None,
            Some([_, ..]) if wanted.like.is_none() => {
                return Err(Error::Usage(
                    "the folder of an image is its class, so there is no --target".into(),
                ));
            }
            Some(_) => {
                let folders: Vec<_> = files.iter().filter_map(|file| class_of(file)).collect();
                Some(data.label(&folders, wanted.like, reading)?)
            }
        };
        let shape = [vec![files.len()], preparation.shape(port.ty.rank())].concat();
        data.layout.images = Some(preparation.clone());
        let source = ColumnSource::Images(Arc::new(Images::new(path, files, preparation, HELD)?));
        data.columns = [Column { source, shape, dtype: port.ty.dtype }].into_iter().chain(labels).collect();
        Ok(data)
    }

    /// Sets the classes, and gives the labels of images that lie in `folders`, which are sorted.
    fn label(&mut self, folders: &[String], like: Option<&Self>, reading: &Reading) -> Result<Column, Error> {
        let mut found = folders.to_vec();
        found.dedup();
        if let Some(split) = found.iter().find(|name| ["train", "training"].contains(&&*folded(name)))
            && entries(&self.path.join(split))?.iter().all(|entry| !is_image(entry))
        {
            let advice = format!("give {}", self.path.join(split).display());
            let why = format!(
                "its folders ({}) are parts of the data, and not classes: {advice}",
                abridged(&found)
            );
            return Err(fault(self.path.display(), why));
        }
        if found.iter().all(|name| name.parse::<u64>().is_ok()) {
            found.sort_by_key(|name| name.parse::<u64>().ok());
        }
        let classes = match like {
            // Training data with no names has labels that are numbers.
            Some(training) => training.classes.clone(),
            None => Some(reading.classes(found, &mut self.notes)),
        };
        if like.is_none() && classes.as_ref().is_some_and(|classes| classes.len() == 1) {
            return Err(fault(self.path.display(), format!("`{}` is its only class", folders[0])));
        }
        let numbered = || classes.iter().flatten().zip(0_i64..);
        let exact: HashMap<_, _> = numbered().collect();
        let loose: HashMap<_, _> = numbered().map(|(name, label)| (folded(name), label)).collect();
        let labels = folders.iter().map(|name| {
            let label = exact.get(name).or_else(|| loose.get(&folded(name))).copied();
            label.or_else(|| name.parse().ok().filter(|_| classes.is_none())).ok_or_else(|| {
                fault(self.path.join(name).display(), "it is not one of the classes of the training data")
            })
        });
        let labels = labels.collect::<Result<Vec<_>, _>>()?;
        (self.target, self.classes) = (vec!["class".into()], classes.clone());
        Ok(Column::of(Tensor::new(&[labels.len(), 1], &labels)?))
    }
}

#[cfg(test)]
mod tests {
    use anfora::{Model, Options};

    use super::*;

    #[test]
    fn images_that_are_not_held_are_decoded_for_each_batch() {
        let folder = tempfile::tempdir().unwrap();
        let save =
            |level: u8, path: &Path| image::GrayImage::from_pixel(3, 5, [level].into()).save(path).unwrap();
        let paths: Vec<_> = (0..4).map(|at| folder.path().join(format!("{at}.png"))).collect();
        [0, 51, 102, 255].into_iter().zip(&paths).for_each(|(level, path)| save(level, path));
        let module = anfora_ir::text::parse("m", "fn main(x: f32[n, 1, 1, 1]) { x }").unwrap();
        let model = Model::new(module, &Options::default()).unwrap();
        let preparation = Preparation::new(&model.inputs()[0], &Default::default(), None).unwrap();

        let images = Images::new(folder.path(), paths.clone(), preparation, 2).unwrap();
        assert_eq!(images.batch(&[3, 1, 2, 0]).unwrap().as_slice::<f32>().unwrap(), [1.0, 0.2, 0.4, 0.0]);
        save(7, &paths[3]);
        assert!(images.batch(&[3]).unwrap_err().to_string().contains("3.png: it has changed"));
    }
}
