//! The bytes of a test file, in memory or on disk, with the digests that a Hub gives for them.

use std::{
    fs::File,
    io::{Read, Write},
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use sha2::{Digest, Sha256};

/// The size limit of a file in Git. Larger files are kept in LFS, so they have a SHA-256 and come
/// from the CDN.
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
    /// A file on disk, from the offset `start` on. It is sent with `sendfile`, so that a benchmark
    /// measures the client.
    Disk {
        file: File,
        start: u64,
    },
}

impl Content {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        let bytes = bytes.into();
        Self::from_parts(
            bytes.len() as u64,
            hex::encode(Sha256::digest(&bytes)),
            Bytes::Memory(bytes),
        )
    }

    /// Random bytes, which are the same for the same seed.
    pub fn noise(seed: u64, size: usize) -> Self {
        let mut bytes = vec![0; size];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        Self::new(bytes)
    }

    /// Random bytes in a new file at `path`.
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

        Self::from_parts(
            mebibytes << 20,
            hex::encode(hasher.finalize()),
            Bytes::Disk { file, start: 0 },
        )
    }

    /// Zeros in a new sparse file at `path`, which takes no disk space.
    pub fn zeros_on_disk(mebibytes: u64, path: &Path) -> Self {
        let file = File::create_new(path).unwrap();
        file.set_len(mebibytes << 20).unwrap();

        let mut hasher = Sha256::new();
        let block = vec![0; 1 << 20];
        for _ in 0..mebibytes {
            hasher.update(&block);
        }

        Self::from_parts(
            mebibytes << 20,
            hex::encode(hasher.finalize()),
            Bytes::Disk { file, start: 0 },
        )
    }

    /// Like [`Self::zeros_on_disk`], but with a made-up digest, since hashing it would take long.
    pub fn unhashed_zeros(size: u64, path: &Path) -> Self {
        let file = File::create_new(path).unwrap();
        file.set_len(size).unwrap();
        Self::from_parts(size, "0".repeat(64), Bytes::Disk { file, start: 0 })
    }

    /// A part of a file on disk. It takes no further space.
    pub fn part(&self, offset: u64, size: u64) -> Self {
        let Bytes::Disk { file, start } = self.bytes() else {
            panic!("the content is in memory");
        };
        let mut hasher = Sha256::new();
        for done in (0..size).step_by(1 << 20) {
            hasher.update(self.read(offset + done, (size - done).min(1 << 20) as usize));
        }
        let bytes = Bytes::Disk {
            file: file.try_clone().unwrap(),
            start: start + offset,
        };
        Self::from_parts(size, hex::encode(hasher.finalize()), bytes)
    }

    fn from_parts(size: u64, sha256: String, bytes: Bytes) -> Self {
        // For a file in LFS, the Git blob is its pointer file.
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
            Bytes::Disk { file, start } => {
                let mut bytes = vec![0; length];
                file.read_exact_at(&mut bytes, start + offset).unwrap();
                bytes
            }
        }
    }

    /// Whether the file at `path` has exactly these bytes.
    pub fn is_in(&self, path: &Path) -> bool {
        let Ok(file) = File::open(path) else {
            return false;
        };
        let has_same_size = file
            .metadata()
            .is_ok_and(|metadata| metadata.len() == self.size());
        if !has_same_size {
            return false;
        }

        let block_matches = |offset: u64| {
            let mut found = Vec::with_capacity(1 << 20);
            (&file).take(1 << 20).read_to_end(&mut found).unwrap();
            let length = (self.size() - offset).min(1 << 20) as usize;
            found == self.read(offset, length)
        };
        (0..self.size()).step_by(1 << 20).all(block_matches)
    }

    pub(crate) fn is_lfs(&self) -> bool {
        self.size() > LARGEST_GIT_FILE
    }

    pub(crate) fn bytes(&self) -> &Bytes {
        &self.0.bytes
    }
}
