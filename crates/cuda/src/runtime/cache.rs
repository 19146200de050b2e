//! Machine code on disk. The cache only saves time: whatever goes wrong with it is a miss.

use std::env::var_os;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use super::Result;

/// A file holds its whole key, so that two keys with one hash cannot be confused, then the value, then
/// a checksum of both.
pub struct Cache {
    folder: Option<PathBuf>,
    most_bytes: u64,
    has_grown: AtomicBool,
}

impl Cache {
    pub fn new(folder: Option<PathBuf>, most_bytes: u64) -> Self {
        Self { folder, most_bytes, has_grown: AtomicBool::new(false) }
    }

    pub fn for_user() -> Self {
        let absolute = |name| var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let root = match cfg!(windows) {
            true => absolute("LOCALAPPDATA"),
            false => absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache"))),
        };
        Self::new(root.map(|root| root.join("anfora/cuda")), 256 << 20)
    }

    pub fn get_or_make(&self, key: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let Some(folder) = &self.folder else { return make() };
        let key = [key.as_bytes(), b"\0"].concat();
        let path = folder.join(format!("{:016x}", hash(&key)));
        let read = || {
            let file = std::fs::read(&path).ok()?;
            let (contents, checksum) = file.split_last_chunk()?;
            contents
                .strip_prefix(&key[..])
                .filter(|_| hash(contents).to_le_bytes() == *checksum)
                .map(Vec::from)
        };
        if let Some(value) = read() {
            // Windows sets the time only through a handle that may write.
            let file = std::fs::File::options().write(true).open(&path);
            file.and_then(|file| file.set_modified(SystemTime::now())).ok();
            return Ok(value);
        }
        let value = make()?;
        let write = || -> std::io::Result<()> {
            std::fs::create_dir_all(folder)?;
            let (mut file, contents) =
                (tempfile::NamedTempFile::new_in(folder)?, [&key[..], &value].concat());
            file.write_all(&contents)?;
            file.write_all(&hash(&contents).to_le_bytes())?;
            file.persist(&path)?;
            Ok(())
        };
        self.has_grown.fetch_or(write().is_ok(), Ordering::Relaxed);
        Ok(value)
    }

    /// Deletes the files that were used longest ago, until the rest fit.
    pub fn prune(&self) {
        let Some(folder) = self.folder.as_ref().filter(|_| self.has_grown.swap(false, Ordering::Relaxed))
        else {
            return;
        };
        let describe = |entry: std::fs::DirEntry| {
            let facts = entry.metadata().ok()?;
            Some((facts.modified().ok()?, facts.len(), entry.path()))
        };
        let mut files: Vec<_> =
            folder.read_dir().into_iter().flatten().flatten().filter_map(describe).collect();
        files.sort_unstable();
        let mut total = 0;
        for (_, bytes, path) in files.into_iter().rev() {
            total += bytes;
            if total > self.most_bytes {
                std::fs::remove_file(path).ok();
            }
        }
    }
}

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    hasher.finish()
}
