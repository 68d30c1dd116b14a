//! Which layers a request takes. Each is delivered, left out by the filters, or the cause of a refusal. No I/O.

use std::collections::HashSet;

use modelcache_manifest::{
    Archive, Archives, Check, Error, PinnedFile, Reason, RelPath, Request, Result, Warning,
    WarningReason, quoted, weights,
};

use super::layers::{Content, Layer};
use crate::listing::Listing;

/// Where KServe's modelcar images keep the model.
const MODELCAR_ROOT: &str = "models";

pub struct Choice<'a> {
    pub listing: Listing<'a, PinnedFile>,
    pub archives: Option<Archives>,
    pub warnings: Vec<Warning>,
}

impl Layer {
    fn pinned(&self, path: RelPath) -> PinnedFile {
        let file = PinnedFile::new(path, Some(self.size), Check::Sha256(self.digest));
        PinnedFile {
            repository: self.repository.clone(),
            ..file
        }
    }
}

/// `remote_paths` are those of content that has no layer, and that we do not fetch.
pub fn choose<'a>(
    layers: &[Layer],
    remote_paths: &[String],
    request: &'a Request,
) -> Result<Choice<'a>> {
    let selection = &request.selection;
    let mut listing = Listing::new(request);
    let mut warnings = Vec::new();
    let mut archives = Vec::new();
    let mut is_revised = false;
    let mut files = HashSet::new();
    for (index, layer) in layers.iter().enumerate() {
        let stand_in = format!("layer-{index}");
        let archive = Archive::new(format!(".layers/{index:04}").parse()?);
        let archive = match &layer.content {
            Content::File(path) if files.insert((path, layer.digest)) => {
                listing.add(path, true, || Ok(layer.pinned(path.parse()?)))?;
                continue;
            }
            // The same file once more. Other content under its name is refused with the pin.
            Content::File(_) | Content::Empty => continue,
            Content::Unnamed(media_type) => {
                listing.add(&stand_in, true, || Ok(layer.pinned(stand_in.parse()?)))?;
                warnings.extend(
                    selection
                        .selects(&stand_in)
                        .then(|| unnamed(&stand_in, media_type)),
                );
                continue;
            }
            // It may hold anything, so `include` cannot rule it out.
            Content::Unsupported(_) if selection.excludes(&stand_in) => {
                listing.listed.insert(stand_in, false);
                continue;
            }
            Content::Unsupported(flaw) => {
                let message = format!(
                    "layer {index} {flaw}; pack it anew, or exclude {}",
                    quoted(&stand_in)
                );
                return Err(Error::new(Reason::UnsafeArchive, message));
            }
            Content::Compressed(path) => {
                listing.listed.insert(path.clone(), selection.selects(path));
                if !selection.selects(path) {
                    continue;
                }
                Archive {
                    file: Some(path.parse()?),
                    ..archive
                }
            }
            Content::Tar(tar) => {
                if let Some(path) = tar.path.as_ref().filter(|_| tar.is_one_file) {
                    listing.listed.insert(path.clone(), selection.selects(path));
                    if !selection.selects(path) {
                        continue;
                    }
                }
                // Release 0.1.0 let a filter drop a link to a folder, with all that is in it.
                is_revised |= tar.was_misread || (!tar.is_one_file && !selection.is_everything());
                let root = tar.is_of_image.then(|| MODELCAR_ROOT.parse()).transpose()?;
                Archive {
                    root,
                    folder: tar.folder.as_deref().map(str::parse).transpose()?,
                    ..archive
                }
            }
        };
        is_revised |= archive.folder.is_some() || archive.file.is_some();
        listing.chosen.push(layer.pinned(archive.path.clone()));
        archives.push(archive);
    }
    for path in remote_paths
        .iter()
        .map(|path| path.trim_start_matches("./").trim_end_matches('/'))
    {
        if selection.selects(path) {
            let message = format!(
                "the kit keeps the dataset {} elsewhere, which is not supported; exclude that path",
                quoted(path)
            );
            return Err(Error::new(Reason::UnsafeArchive, message));
        }
        listing.listed.insert(path.into(), false);
    }
    if listing.chosen.is_empty() && listing.listed.is_empty() {
        return Err(Error::new(
            Reason::NoFilesSelected,
            "the artifact has no layers; check its name and tag",
        ));
    }
    listing.check_choice(None)?;
    if archives.is_empty() {
        warnings.extend(listing.warnings());
        return Ok(Choice {
            listing,
            archives: None,
            warnings,
        });
    }
    let archives = Archives {
        layers: archives,
        selection: selection.clone(),
        unmatched: listing.unmatched_patterns(),
        excluded_weights: weights::some_excluded(&listing.listed, selection).cloned(),
        is_strict: true,
        is_revised,
    };
    Ok(Choice {
        listing,
        archives: Some(archives),
        warnings,
    })
}

fn unnamed(stand_in: &str, media_type: &str) -> Warning {
    let message = format!(
        "a layer of the type {} has no name, and is delivered as {}; give it a title, or exclude it",
        quoted(media_type),
        quoted(stand_in)
    );
    Warning::new(WarningReason::UnnamedLayer, message)
}
