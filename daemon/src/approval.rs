//! Describes what a revision really holds, for a policy to judge before that is published.

use std::{io::Read, path::PathBuf};

use modelcache_manifest::{
    Contents, Error, Evidence, Reason, Result, SealedFile,
    signature::{MAX_SIGNATURE_BYTES, SIGNATURE_FILE},
};
use modelcache_store::Store;

/// The files must be among the store's blobs. It blocks.
pub fn contents(store: &Store, files: &[SealedFile]) -> Result<Contents> {
    Ok(Contents {
        files: files.to_vec(),
        evidence: signature_among(files, |file| store.blobs().path(file.sha256))?,
    })
}

/// It blocks.
pub fn signature_among(
    files: &[SealedFile],
    path_of: impl Fn(&SealedFile) -> PathBuf,
) -> Result<Evidence> {
    let mut evidence = Evidence::default();
    let mut all = files.iter();
    if let Some(signature) = all.find(|file| file.path.as_str() == SIGNATURE_FILE) {
        let mut content = Vec::new();
        std::fs::File::open(path_of(signature))
            .and_then(|file| {
                let mut start = file.take(MAX_SIGNATURE_BYTES as u64 + 1);
                start.read_to_end(&mut content)
            })
            .map_err(|error| {
                let message = format!("cannot read {SIGNATURE_FILE}: {error}; check the disk");
                Error::new(Reason::CacheUnusable, message)
            })?;
        evidence.add_file(&content);
    }
    Ok(evidence)
}
