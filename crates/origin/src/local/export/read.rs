//! Reads an export's manifests, and finds its files. Their bytes are checked when they are stored.

use std::{
    collections::HashMap,
    fs::File,
    path::{Path, PathBuf},
};

use modelcache_manifest::{Digest, Error, Reason, Result, quoted};
use serde::de::DeserializeOwned;

use super::{BLOBS, Descriptor, Exported, INDEX, Index, Manifest, Packed, REVISION};
use crate::local::file::{LocalFile, shown, unreadable};

/// The limit is above the size of a manifest that has the most files.
const MAX_DOCUMENT_BYTES: u64 = 256 << 20;
const MAX_ENTRIES: usize = 1_000_000;
const MAX_MANIFESTS: usize = 4096;

/// `path` is the tar, or a folder with its content.
pub fn read(path: &Path) -> Result<Vec<Packed>> {
    let layout = if path.is_dir() {
        Layout::Folder(path.into())
    } else {
        Layout::of_tar(path)?
    };
    layout.models().map_err(|error| error.about(shown(path)))
}

enum Layout {
    Folder(PathBuf),
    Tar(HashMap<String, LocalFile>),
}

fn damaged(what: impl std::fmt::Display) -> Error {
    let message = format!("it is damaged, since {what}; copy it again, or export it again");
    Error::new(Reason::UnsafeArchive, message)
}

impl Layout {
    fn of_tar(path: &Path) -> Result<Self> {
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(Error::invalid(format!(
                "{} is no regular file; save the export to one",
                shown(path)
            )));
        }
        let whole = LocalFile::at(path)?;
        let mut archive =
            tar::Archive::new(File::open(path).map_err(|error| unreadable(path, error))?);
        let no_tar = |error: std::io::Error| {
            let message = format!(
                "{} is no tar, or is damaged ({}); decompress it if it is compressed, or copy \
                 it again",
                shown(path),
                quoted(&error.to_string())
            );
            Error::new(Reason::UnsafeArchive, message)
        };

        // Raw entries are read, since the library would load an extended header of any size.
        let mut files = HashMap::new();
        for entry in archive
            .entries_with_seek()
            .map_err(no_tar)?
            .raw(true)
            .take(MAX_ENTRIES)
        {
            let entry = entry.map_err(no_tar)?;
            let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let content = whole.part(entry.raw_file_position(), entry.size());
            let content = content.ok_or_else(|| damaged("it is cut short").about(shown(path)))?;
            files.insert(name.trim_start_matches("./").into(), content);
        }

        Ok(Self::Tar(files))
    }

    fn file(&self, name: &str) -> Option<LocalFile> {
        match self {
            Self::Folder(folder) => LocalFile::at(&folder.join(name)).ok(),
            Self::Tar(files) => files.get(name).cloned(),
        }
    }

    fn blob(&self, sha256: Digest, size: u64) -> Result<LocalFile> {
        let found = self
            .file(&format!("{BLOBS}{sha256}"))
            .filter(|found| found.size() == size);
        found.ok_or_else(|| damaged(format!("it has no blob {sha256} of {size} bytes")))
    }

    fn document<T: DeserializeOwned>(&self, descriptor: &Descriptor) -> Result<T> {
        let sha256 = descriptor
            .digest
            .parse()
            .map_err(|_| damaged("a digest is malformed"))?;
        let content = read_limited(&self.blob(sha256, descriptor.size)?)?;
        if Digest::of(&content) != sha256 {
            return Err(damaged(format!("the blob {sha256} has another digest")));
        }

        parse(&content)
    }

    fn models(&self) -> Result<Vec<Packed>> {
        let Some(index) = self.file(INDEX) else {
            let message = "it has no index.json, so it is no export or is cut short; give the \
                           whole file that `modelcache export` wrote, or a cache folder";
            return Err(Error::new(Reason::UnsafeArchive, message));
        };
        let index: Index = parse(&read_limited(&index)?)?;
        if !(1..=MAX_MANIFESTS).contains(&index.manifests.len()) {
            return Err(damaged(format!(
                "its index does not have 1 to {MAX_MANIFESTS} manifests"
            )));
        }

        let mut models = Vec::new();
        let mut others = Vec::new();
        let mut subjects = Vec::new();
        for descriptor in &index.manifests {
            let manifest: Manifest = self.document(descriptor)?;
            if manifest.artifact_type == REVISION {
                models.push(self.packed(self.document(&manifest.config)?)?);
                subjects.extend(manifest.subject.map(|subject| subject.digest));
            } else if manifest.subject.is_none() {
                others.push(&descriptor.digest);
            }
        }

        if let Some(digest) = others.iter().find(|digest| !subjects.contains(digest)) {
            let message = format!(
                "nothing in it says which source {digest} is of; give what `modelcache export` \
                 wrote, or copy that with `oras cp -r`"
            );
            return Err(Error::new(Reason::UnsafeArchive, message));
        }
        Ok(models)
    }

    fn packed(&self, exported: Exported) -> Result<Packed> {
        let Some(original) = &exported.offer.original else {
            return Err(damaged("a revision has no source"));
        };
        let seal = &exported.offer.seal;
        if let Some(pin) = &exported.pin
            && (pin.commit() != original.commit.as_deref() || seal.check_against(pin).is_err())
        {
            return Err(damaged("a seal contradicts its pin"));
        }

        let files = seal
            .files
            .iter()
            .map(|file| self.blob(file.sha256, file.size));
        Ok(Packed {
            files: files.collect::<Result<_>>()?,
            exported,
        })
    }
}

fn read_limited(document: &LocalFile) -> Result<Vec<u8>> {
    if document.size() > MAX_DOCUMENT_BYTES {
        return Err(damaged("a manifest is larger than 256 MiB"));
    }

    document.read_all()
}

fn parse<T: DeserializeOwned>(content: &[u8]) -> Result<T> {
    serde_json::from_slice(content).map_err(|error| {
        damaged(format!(
            "a manifest cannot be read ({})",
            quoted(&error.to_string())
        ))
    })
}
