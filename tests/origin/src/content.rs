use std::{
    fs::File,
    io::{Read, Write},
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use sha2::{Digest, Sha256};

/// Larger files are kept in LFS, and so have a SHA-256 and come from the CDN.
const LARGEST_GIT_FILE: u64 = 100_000;

/// The bytes of one file. Clones share them.
#[derive(Clone)]
pub struct Content(Arc<Inner>);

struct Inner {
    bytes: Bytes,
    size: u64,
    sha256: String,
    git_blob: String,
}

pub(crate) enum Bytes {
    Memory(Vec<u8>),
    /// Sent with `sendfile`, so that a benchmark measures the client.
    Disk(File),
}

impl Content {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        let bytes = bytes.into();
        Self::describe(
            bytes.len() as u64,
            hex::encode(Sha256::digest(&bytes)),
            Bytes::Memory(bytes),
        )
    }

    pub fn noise(seed: u64, size: usize) -> Self {
        let mut bytes = vec![0; size];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        Self::new(bytes)
    }

    pub fn noise_on_disk(seed: u64, mebibytes: u64, path: &Path) -> Self {
        let mut file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(path)
            .unwrap();
        let mut random = fastrand::Rng::with_seed(seed);
        let mut hasher = Sha256::new();
        let mut block = vec![0; 1 << 20];
        for _ in 0..mebibytes {
            random.fill(&mut block);
            hasher.update(&block);
            file.write_all(&block).unwrap();
        }
        Self::describe(
            mebibytes << 20,
            hex::encode(hasher.finalize()),
            Bytes::Disk(file),
        )
    }

    /// It takes no room.
    pub fn zeros_on_disk(mebibytes: u64, path: &Path) -> Self {
        let file = File::create_new(path).unwrap();
        let mut hasher = Sha256::new();
        let block = vec![0; 1 << 20];
        file.set_len(mebibytes << 20).unwrap();
        (0..mebibytes).for_each(|_| hasher.update(&block));
        Self::describe(
            mebibytes << 20,
            hex::encode(hasher.finalize()),
            Bytes::Disk(file),
        )
    }

    fn describe(size: u64, sha256: String, bytes: Bytes) -> Self {
        let pointer = format!(
            "version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n"
        );
        let in_git = match &bytes {
            Bytes::Memory(bytes) if size <= LARGEST_GIT_FILE => bytes,
            _ => pointer.as_bytes(),
        };
        let git_blob = sha1::Sha1::new_with_prefix(format!("blob {}\0", in_git.len()))
            .chain_update(in_git)
            .finalize();
        Self(Arc::new(Inner {
            git_blob: hex::encode(git_blob),
            bytes,
            size,
            sha256,
        }))
    }

    pub fn size(&self) -> u64 {
        self.0.size
    }

    pub fn sha256(&self) -> &str {
        &self.0.sha256
    }

    pub fn git_blob(&self) -> &str {
        &self.0.git_blob
    }

    pub fn read(&self, offset: u64, length: usize) -> Vec<u8> {
        match &self.0.bytes {
            Bytes::Memory(bytes) => bytes[offset as usize..][..length].into(),
            Bytes::Disk(file) => {
                let mut bytes = vec![0; length];
                file.read_exact_at(&mut bytes, offset).unwrap();
                bytes
            }
        }
    }

    /// Compares byte for byte.
    pub fn is_in(&self, path: &Path) -> bool {
        let Ok(file) = File::open(path) else {
            return false;
        };
        let same = |offset: u64| {
            let mut found = Vec::with_capacity(1 << 20);
            (&file).take(1 << 20).read_to_end(&mut found).unwrap();
            found == self.read(offset, (self.size() - offset).min(1 << 20) as usize)
        };
        file.metadata()
            .is_ok_and(|found| found.len() == self.size())
            && (0..self.size()).step_by(1 << 20).all(same)
    }

    pub(crate) fn is_lfs(&self) -> bool {
        self.size() > LARGEST_GIT_FILE
    }

    pub(crate) fn bytes(&self) -> &Bytes {
        &self.0.bytes
    }
}
