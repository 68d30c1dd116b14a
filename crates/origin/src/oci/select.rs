//! Applies a request's filters to an artifact's layers. This module does no I/O.
//!
//! Every layer with content is pinned, is left out by the filters, or causes an error.

use std::collections::HashSet;

use modelcache_manifest::{
    Archive, Archives, Check, Digest, Error, PinnedFile, Reason, RelPath, Request, Result,
    Selection, Warning, WarningReason, oci::MODELCAR_ROOT, quoted,
};

use super::layers::{Content, Layer, Tar};
use crate::{
    http::Http,
    listing::{Listing, NAMES_PER_TURN},
};

pub struct SelectedLayers<'a> {
    /// The paths that are known without unpacking, and a pinned file for each selected layer.
    pub listing: Listing<'a, PinnedFile>,
    /// How to unpack the selected layers. It is `None` if all of them are plain files.
    pub archives: Option<Archives>,
    pub warnings: Vec<Warning>,
}

/// Selects the layers to download. `remote_paths` are the paths of content that has no layer, which
/// modelcache does not fetch.
pub async fn select_layers<'a>(
    layers: &[Layer],
    remote_paths: &[String],
    request: &'a Request,
    http: &Http,
) -> Result<SelectedLayers<'a>> {
    let mut selector = Selector::new(request, http);
    for (index, layer) in layers.iter().enumerate() {
        selector.add_layer(index, layer)?;
        if index % NAMES_PER_TURN == 0 {
            tokio::task::yield_now().await;
        }
    }
    for path in remote_paths {
        selector.add_remote_path(path)?;
    }
    selector.finish()
}

/// Builds a [`SelectedLayers`], one layer at a time.
struct Selector<'a> {
    selection: &'a Selection,
    listing: Listing<'a, PinnedFile>,
    archives: Vec<Archive>,
    warnings: Vec<Warning>,
    /// The path and the digest of each plain file so far.
    seen_files: HashSet<(String, Digest)>,
    /// Whether release 0.1.0 would unpack the same layers into different files.
    is_revised: bool,
}

impl<'a> Selector<'a> {
    fn new(request: &'a Request, http: &Http) -> Self {
        Self {
            selection: &request.selection,
            listing: Listing::new(request, http),
            archives: Vec::new(),
            warnings: Vec::new(),
            seen_files: HashSet::new(),
            is_revised: false,
        }
    }

    fn add_layer(&mut self, index: usize, layer: &Layer) -> Result<()> {
        match &layer.content {
            Content::File(path) => self.add_file(layer, path),
            Content::Unnamed { media_type } => self.add_unnamed(index, layer, media_type),
            Content::Compressed(path) => self.add_compressed(index, layer, path),
            Content::Tar(tar) => self.add_tar(index, layer, tar),
            Content::Unsupported { problem } => self.add_unsupported(index, problem),
            Content::Empty => Ok(()),
        }
    }

    /// A repetition of the same file is skipped. Different content under the same path is refused
    /// later, when the pin is built.
    fn add_file(&mut self, layer: &Layer, path: &str) -> Result<()> {
        let is_new = self.seen_files.insert((path.to_owned(), layer.digest));
        if !is_new {
            return Ok(());
        }
        self.listing
            .add(path, true, || Ok(pinned_file(layer, path.parse()?)))
    }

    fn add_unnamed(&mut self, index: usize, layer: &Layer, media_type: &str) -> Result<()> {
        let name = placeholder_name(index);
        self.listing
            .add(&name, true, || Ok(pinned_file(layer, name.parse()?)))?;

        if self.listing.listed[&name] {
            let message = format!(
                "a layer of the type {} has no name, and is delivered as {}; \
                 give it a title, or exclude it",
                quoted(media_type),
                quoted(&name)
            );
            self.warnings
                .push(Warning::new(WarningReason::UnnamedLayer, message));
        }
        Ok(())
    }

    /// Fails unless `exclude` names the layer. `include` cannot rule the layer out, since it may
    /// hold any file.
    fn add_unsupported(&mut self, index: usize, problem: &str) -> Result<()> {
        let name = placeholder_name(index);
        if !self.listing.filter.excludes(&name)? {
            let message = format!(
                "layer {index} {problem}; pack it anew, or exclude {}",
                quoted(&name)
            );
            return Err(Error::new(Reason::UnsafeArchive, message));
        }

        self.listing.add_path(&name, false)?;
        Ok(())
    }

    fn add_compressed(&mut self, index: usize, layer: &Layer, path: &str) -> Result<()> {
        if !self.listing.add_path(path, true)? {
            return Ok(());
        }

        let mut archive = Archive::new(archive_path(index)?);
        archive.file = Some(path.parse()?);
        self.add_archive(layer, archive);
        Ok(())
    }

    fn add_tar(&mut self, index: usize, layer: &Layer, tar: &Tar) -> Result<()> {
        if tar.is_one_file
            && let Some(path) = &tar.path
            && !self.listing.add_path(path, true)?
        {
            return Ok(());
        }

        // In release 0.1.0, a filter could drop a link to a folder, and all the files in it.
        let filters_entries = !tar.is_one_file && !self.selection.is_everything();
        if tar.was_misread || filters_entries {
            self.is_revised = true;
        }

        let mut archive = Archive::new(archive_path(index)?);
        if tar.is_image_layer {
            archive.root = Some(MODELCAR_ROOT.parse()?);
        }
        if let Some(folder) = &tar.folder {
            archive.folder = Some(folder.parse()?);
        }
        self.add_archive(layer, archive);
        Ok(())
    }

    fn add_archive(&mut self, layer: &Layer, archive: Archive) {
        if archive.folder.is_some() || archive.file.is_some() {
            self.is_revised = true;
        }
        self.listing
            .selected
            .push(pinned_file(layer, archive.path.clone()));
        self.archives.push(archive);
    }

    /// Fails if the filters select content that is kept outside the registry.
    fn add_remote_path(&mut self, path: &str) -> Result<()> {
        let path = path.trim_start_matches("./").trim_end_matches('/');
        if self.listing.add_path(path, true)? {
            let message = format!(
                "the kit keeps the dataset {} elsewhere, which is not supported; exclude that path",
                quoted(path)
            );
            return Err(Error::new(Reason::UnsafeArchive, message));
        }
        Ok(())
    }

    fn finish(self) -> Result<SelectedLayers<'a>> {
        let listing = self.listing;
        if listing.selected.is_empty() && listing.listed.is_empty() {
            let message = "the artifact has no layers; check its name and tag";
            return Err(Error::new(Reason::NoFilesSelected, message));
        }
        listing.check_selection(None)?;

        let mut warnings = self.warnings;
        let archives = if self.archives.is_empty() {
            warnings.extend(listing.warnings());
            None
        } else {
            // Warnings about the filters must wait until the archives' entries are known.
            Some(Archives {
                layers: self.archives,
                selection: self.selection.clone(),
                unmatched: listing.filter.unmatched(),
                excluded_weights: listing.filter.excluded_weights().map(String::from),
                is_strict: true,
                is_revised: self.is_revised,
            })
        };
        Ok(SelectedLayers {
            listing,
            archives,
            warnings,
        })
    }
}

/// The name by which filters and messages refer to a layer that has no name of its own.
fn placeholder_name(index: usize) -> String {
    format!("layer-{index}")
}

/// The path in the pin of a layer that must be unpacked.
fn archive_path(index: usize) -> Result<RelPath> {
    format!(".layers/{index:04}").parse()
}

fn pinned_file(layer: &Layer, path: RelPath) -> PinnedFile {
    PinnedFile {
        repository: layer.repository.clone(),
        ..PinnedFile::new(path, Some(layer.size), Check::Sha256(layer.digest))
    }
}
