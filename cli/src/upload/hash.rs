//! Hashes a folder's files on all cores, to make its offer.

use std::{
    cmp::Reverse,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

use modelcache_manifest::{Digest, Error, Offer, Result, Seal, SealedFile};
use modelcache_origin::local::{Folder, LocalFile};
use modelcache_store::{
    blob::Effort,
    hash::{FileHasher, PIECE_BYTES},
};

use crate::meter::Meter;

const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Hashing {
    bytes_done: AtomicU64,
    has_failed: AtomicBool,
}

/// It blocks, and shows its progress.
pub fn offer(folder: &Folder) -> Result<Offer> {
    let total = folder.files.values().map(LocalFile::size).sum();
    // The largest go first, since the last to end sets the time.
    let mut queue = Vec::from_iter(&folder.files);
    queue.sort_by_key(|(_, file)| Reverse(file.size()));
    let queue = Mutex::new(queue.into_iter());
    let hashing = Hashing::default();

    let (results, hashed) = mpsc::channel();
    let mut files = Vec::new();
    std::thread::scope(|scope| {
        for results in vec![results; Effort::all_cores().threads] {
            let (queue, hashing) = (&queue, &hashing);
            scope.spawn(move || {
                let mut buffers = Default::default();
                for (path, file) in std::iter::from_fn(|| queue.lock().unwrap().next()) {
                    let sealed = |sha256| SealedFile {
                        path: path.clone(),
                        size: file.size(),
                        sha256,
                    };
                    if results
                        .send(hashing.digest(file, &mut buffers).map(sealed))
                        .is_err()
                    {
                        return;
                    }
                }
            });
        }

        let mut meter = Meter::new("hashing");
        // Dropping the receiver ends the threads after a failure.
        let hashed = hashed;
        loop {
            match hashed.recv_timeout(REDRAW_INTERVAL) {
                Ok(file) => {
                    files.push(file.inspect_err(|_| hashing.has_failed.store(true, Relaxed))?)
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok::<_, Error>(()),
            }
            let done = hashing.bytes_done.load(Relaxed);
            meter.show(done, total, done);
        }
    })?;

    files.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(Offer {
        seal: Seal { files },
        original: None,
        evidence: folder.evidence.clone(),
    })
}

impl Hashing {
    /// Another thread reads the next piece while this one hashes.
    fn digest(&self, file: &LocalFile, [piece, next]: &mut [Vec<u8>; 2]) -> Result<Digest> {
        let mut reader = file.reader(0..file.size())?;
        let mut read = |buffer: &mut Vec<u8>| {
            if self.has_failed.load(Relaxed) {
                return Err(Error::stopped());
            }
            reader.fill(buffer, PIECE_BYTES as u64)?;
            self.bytes_done.fetch_add(buffer.len() as u64, Relaxed);
            Ok(())
        };

        let mut hasher = FileHasher::default();
        read(piece)?;
        while piece.len() == PIECE_BYTES {
            std::thread::scope(|scope| {
                let reading = scope.spawn(|| read(next));
                hasher.add(piece);
                reading.join().expect("reading does not panic")
            })?;
            std::mem::swap(piece, next);
        }
        hasher.add(piece);
        Ok(hasher.finish().sha256)
    }
}
