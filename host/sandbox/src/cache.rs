//! Compiled code on disk.
//!
//! What is read here will run as machine code. So the directory must be writable by this user alone, and each file
//! ends with a checksum of its name and contents, which a torn, renamed or foreign file fails.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
    time::SystemTime,
};

use cap_std::{
    ambient_authority,
    fs::{Dir, DirBuilder, DirBuilderExt, MetadataExt},
};
use sha2::{Digest, Sha256};

const SUBDIRECTORY: &str = "compiled";
const CHECKSUM_SIZE: usize = 32;

pub(crate) struct Cache {
    dir: Dir,
    capacity: u64,
}

impl Cache {
    /// In bytes. The least recently used files go first.
    pub(crate) const CAPACITY: u64 = 512 << 20;

    pub(crate) fn open(parent: &Path, capacity: u64) -> io::Result<Self> {
        Dir::create_ambient_dir_all(parent, ambient_authority())?;
        let parent = Dir::open_ambient_dir(parent, ambient_authority())?;
        parent.create_dir_with(SUBDIRECTORY, DirBuilder::new().recursive(true).mode(0o700))?;
        let dir = parent.open_dir(SUBDIRECTORY)?;
        let metadata = dir.dir_metadata()?;
        if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o022 != 0 {
            return Err(io::Error::other(format!("other users can write to its subdirectory `{SUBDIRECTORY}`")));
        }
        Ok(Self { dir, capacity })
    }

    /// The checked file, which starts with the code. Files are only ever replaced, so it will not change.
    pub(crate) fn get(&self, key: &str) -> Option<File> {
        let size = self.dir.metadata(key).ok().filter(|found| found.is_file() && found.len() <= self.capacity)?.len();
        let file = self.dir.open(key).ok()?.into_std();
        let (mut checksum, mut recorded) = (checksum_for(key), [0; CHECKSUM_SIZE]);
        io::copy(&mut (&file).take(size.checked_sub(CHECKSUM_SIZE as u64)?), &mut checksum).ok()?;
        (&file).read_exact(&mut recorded).ok()?;
        if recorded != *checksum.finalize() {
            return None;
        }
        // This only orders eviction, and a read-only cache is still of use.
        file.set_modified(SystemTime::now()).ok();
        Some(file)
    }

    pub(crate) fn put(&self, key: &str, code: &[u8]) -> io::Result<()> {
        let Some(room) = self.capacity.checked_sub((code.len() + CHECKSUM_SIZE) as u64) else { return Ok(()) };
        self.shrink_to(room)?;
        let partial = format!("{key}.{:016x}", rand::random::<u64>());
        let written = self.dir.create(&partial).and_then(|mut file| {
            file.write_all(code)?;
            file.write_all(&checksum_for(key).chain_update(code).finalize())?;
            self.dir.rename(&partial, &self.dir, key)
        });
        if written.is_err() {
            self.dir.remove_file(&partial).ok();
        }
        written
    }

    /// Other processes may be doing the same, so a file that has gone is no error.
    fn shrink_to(&self, size: u64) -> io::Result<()> {
        let mut files: Vec<_> = (self.dir.entries()?.flatten())
            .filter_map(|entry| {
                let metadata = entry.metadata().ok().filter(|metadata| metadata.is_file())?;
                Some((metadata.modified().ok()?, metadata.len(), entry.file_name()))
            })
            .collect();
        files.sort();
        let mut kept = 0;
        for (_, len, name) in files.iter().rev() {
            kept += len;
            if kept > size {
                self.dir.remove_file(name).ok();
            }
        }
        Ok(())
    }
}

fn checksum_for(key: &str) -> Sha256 {
    Sha256::new().chain_update(key).chain_update([0])
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

    use super::*;

    #[test]
    fn torn_changed_renamed_and_foreign_files_are_misses() {
        let home = tempfile::tempdir().unwrap();
        let cache = Cache::open(home.path(), 1000).unwrap();
        cache.put("a", b"machine code").unwrap();
        assert!(cache.get("a").is_some());

        let whole = cache.dir.read("a").unwrap();
        assert!(whole.starts_with(b"machine code"));
        cache.dir.write("b", &whole).unwrap();
        assert!(cache.get("b").is_none());
        let changed = [b"M", &whole[1..]].concat();
        for damaged in [&whole[..whole.len() - 1], &changed, b"", &[7; 100]] {
            cache.dir.write("a", damaged).unwrap();
            assert!(cache.get("a").is_none());
        }
    }

    #[test]
    fn a_link_out_of_the_directory_is_not_followed() {
        let home = tempfile::tempdir().unwrap();
        let cache = Cache::open(home.path(), 1000).unwrap();
        cache.put("a", b"code").unwrap();
        let (inside, outside) = (home.path().join("compiled/a"), home.path().join("a"));
        fs::rename(&inside, &outside).unwrap();
        std::os::unix::fs::symlink(&outside, &inside).unwrap();
        assert!(cache.get("a").is_none());
    }

    #[test]
    fn a_directory_that_others_can_write_is_refused() {
        let home = tempfile::tempdir().unwrap();
        Cache::open(home.path(), 1000).unwrap();
        fs::set_permissions(home.path().join(SUBDIRECTORY), fs::Permissions::from_mode(0o777)).unwrap();
        assert!(Cache::open(home.path(), 1000).err().unwrap().to_string().contains("other users can write"));
    }

    #[test]
    fn the_least_recently_used_file_makes_room() {
        let home = tempfile::tempdir().unwrap();
        let cache = Cache::open(home.path(), 300).unwrap();
        for (age, key) in [(20, "used"), (10, "unused")] {
            cache.put(key, &[0; 100]).unwrap();
            let then = SystemTime::now() - Duration::from_secs(age);
            cache.dir.open(key).unwrap().into_std().set_modified(then).unwrap();
        }
        cache.get("used").unwrap();
        cache.put("new", &[0; 100]).unwrap();
        cache.put("too-large", &[0; 300]).unwrap();
        let kept = ["used", "unused", "new", "too-large"].map(|key| cache.get(key).is_some());
        assert_eq!(kept, [true, false, true, false]);
    }
}
