//! Whole files: reading them, replacing them atomically, and finding a model's data beside it.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom};
use std::path::{Component, Path};
use std::time::{Duration, Instant};

use anfora_core::{require_room, try_with_capacity};
use prost::bytes::Bytes;

use crate::FormatError;
use crate::error::{Fallible, ensure};

/// The extension in lower case, or nothing.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Whether two paths lead to one file that exists.
pub fn is_same(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

pub(crate) fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>, FormatError> {
    fs::read(path).map_err(|why| FormatError::new(path, format!("cannot read it: {why}")))
}

/// A file of protocol buffers, if there is also room for the lists of numbers that it may decode to.
pub(crate) fn read_message(path: &Path) -> Result<Bytes, FormatError> {
    let bytes = read(path)?;
    require_room(2 * bytes.len(), "decoding it").map_err(|why| FormatError::new(path, why))?;
    Ok(bytes.into())
}

/// A file to read, and its length.
pub(crate) fn open(path: &Path) -> Result<(BufReader<File>, u64), FormatError> {
    let open = || File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
    let (length, file) = open().map_err(|why| FormatError::new(path, format!("cannot read it: {why}")))?;
    Ok((BufReader::new(file), length))
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Replaces `path` by what `fill` writes, once all of that is on the disk. Until then it lies beside
/// `path` as `.NAME.XXXXXX.draft`.
pub fn write(
    path: &Path,
    fill: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
) -> Result<(), FormatError> {
    let replace = || {
        // `File::create` gives the permissions of an ordinary file, where a temporary one is private.
        let prefix = format!(".{}.", path.file_name().unwrap_or_default().to_string_lossy());
        let draft = tempfile::Builder::new()
            .prefix(&prefix)
            .suffix(".draft")
            .make_in(folder(path), |name| File::create_new(name))?;
        let mut writer = BufWriter::new(draft.as_file());
        fill(&mut writer)?;
        writer.into_inner()?.sync_all()?;
        rename(&draft.into_temp_path(), path)?;
        if cfg!(unix) { File::open(folder(path))?.sync_all() } else { Ok(()) }
    };
    replace().map_err(|why: io::Error| FormatError::new(path, format!("cannot write it: {why}")))
}

/// Puts one file in the place of another, at once. Windows refuses while some program has either open, and
/// virus scanners and indexers open every new file for a moment, so there it waits for them.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    const PATIENCE: Duration = Duration::from_secs(10);
    /// `ERROR_ACCESS_DENIED` and `ERROR_SHARING_VIOLATION`.
    const BUSY: [Option<i32>; 2] = [Some(5), Some(32)];
    let began = Instant::now();
    loop {
        match fs::rename(from, to) {
            Err(why) if cfg!(windows) && BUSY.contains(&why.raw_os_error()) && began.elapsed() < PATIENCE => {
                std::thread::sleep(Duration::from_millis(20));
            }
            outcome => return outcome,
        }
    }
}

/// Bytes of a data file that the model at `model` names. Without a `length`, they run to its end.
///
/// The file must lie in the model's folder. Where the model is a link, as in a Hugging Face cache,
/// it may also be a link into the folder that really holds the model.
pub(crate) fn read_beside(
    model: &Path,
    location: &str,
    offset: u64,
    length: Option<u64>,
) -> Fallible<Vec<u8>> {
    let outside = format!("its data file `{location}` is outside the model's folder");
    let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    ensure!(Path::new(location).components().all(descends), "{outside}");
    let unreadable = |why: io::Error| format!("cannot read its data file `{location}`: {why}");
    let real = |path: &Path| path.canonicalize().map_err(unreadable);
    let path = real(&folder(model).join(location))?;
    ensure!(path.starts_with(real(folder(model))?) || path.starts_with(folder(&real(model)?)), "{outside}");
    ensure!(path.is_file(), "its data file `{location}` is not a file");

    let mut file = File::open(path).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();
    let length = length.unwrap_or(size.saturating_sub(offset));
    let end = offset.saturating_add(length);
    ensure!(end <= size, "its data ends at byte {end}, but `{location}` has only {size}: is it truncated?");
    let mut bytes = try_with_capacity(length as usize, "its data")?;
    bytes.resize(length as usize, 0);
    file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(&mut bytes)).map_err(unreadable)?;
    Ok(bytes)
}
