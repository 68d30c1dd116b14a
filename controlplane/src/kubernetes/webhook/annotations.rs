//! Parses the annotations in which a pod asks for models.

use std::path::Path;

use modelcache_manifest::{Collection, Error, Name, RelPath, Result, quoted};
use serde_json::Value;

use crate::{kubernetes::names::GROUP, model::parse_version};

pub const MODELS: &str = "modelcache.dev/models";
pub const COLLECTIONS: &str = "modelcache.dev/collections";
pub const CONTAINERS: &str = "modelcache.dev/containers";
const MOUNT_PATH: &str = "modelcache.dev/mount-path";
pub const HUB: &str = "modelcache.dev/hub";
const HUB_CACHE: &str = "modelcache.dev/hub-cache";

pub const HOLD_REVISION: &str = "modelcache.dev/hold-revision";
const PREFER_WARM: &str = "modelcache.dev/prefer-warm";
const PREPULL: &str = "modelcache.dev/prepull";

const DEFAULT_MOUNT_PATH: &str = "/mnt/models";
const MAX_MODELS: usize = 64;
const MAX_CONTAINERS: usize = 256;

pub struct Annotations {
    /// There is always at least one model or collection.
    pub models: Vec<RequestedModel>,
    /// Each has the name that its claims are named after, and no version.
    pub collections: Vec<RequestedModel>,
    pub group: Option<Name>,
    /// The containers that get the models. An empty list means all but the init containers.
    pub containers: Vec<String>,
    /// Whether models from the Hub should also appear in a Hugging Face cache folder.
    pub wants_hub_cache: bool,
    /// Whether the pod gets the same revisions as the other pods of its owner.
    pub holds_revision: bool,
    /// Whether the containers' images are pulled before the wait for the models.
    pub prepulls: bool,
    /// Whether the pod prefers the nodes that have its models. It is `None` if unstated.
    pub prefers_warm: Option<bool>,
}

/// One item of the annotation [`MODELS`], which is written `name[@version][:/path]`.
pub struct RequestedModel {
    pub name: Name,
    /// A commit or a revision, or the start of one, in lower case.
    pub version: Option<String>,
    /// Where the containers see the model.
    pub path: String,
}

impl Annotations {
    /// Parses a pod's `metadata.annotations`.
    pub fn parse(annotations: &Value) -> Result<Self> {
        let mount_path = value_of(annotations, MOUNT_PATH).unwrap_or(DEFAULT_MOUNT_PATH);
        let mount_path = parse_path(mount_path).map_err(|error| error.about(MOUNT_PATH))?;

        let models = value_of(annotations, MODELS).unwrap_or_default();
        let models = parse_models(models, &mount_path).map_err(|error| error.about(MODELS))?;
        let collections = value_of(annotations, COLLECTIONS).unwrap_or_default();
        let collections =
            parse_models(collections, &mount_path).map_err(|error| error.about(COLLECTIONS))?;
        if models.is_empty() && collections.is_empty() {
            return Err(count_out_of_range().about(MODELS));
        }
        check_no_overlap(&Vec::from_iter(models.iter().chain(&collections)))
            .map_err(|error| error.about(MODELS))?;
        let collections = collections
            .into_iter()
            .map(RequestedModel::into_collection)
            .collect::<Result<_>>();
        let collections = collections.map_err(|error| error.about(COLLECTIONS))?;

        let containers = containers_in(annotations)?;
        let group = match value_of(annotations, GROUP) {
            Some(text) => Some(text.parse::<Name>().map_err(|error| error.about(GROUP))?),
            None => None,
        };

        Ok(Self {
            models,
            collections,
            group,
            containers,
            wants_hub_cache: parse_flag(annotations, HUB_CACHE)?.unwrap_or(true),
            holds_revision: parse_flag(annotations, HOLD_REVISION)?.unwrap_or(false),
            prepulls: parse_flag(annotations, PREPULL)?.unwrap_or(false),
            prefers_warm: parse_flag(annotations, PREFER_WARM)?,
        })
    }
}

impl RequestedModel {
    /// A model that is given no path is mounted at `<mount_path>/<name>`.
    fn parse(text: &str, mount_path: &str) -> Result<Self> {
        let (model, path) = split_suffix(text, ':');
        if text.contains("://") || model.contains('/') {
            return Err(Error::invalid(
                "it names a source; give the name of that source's CachedModel",
            ));
        }

        let (name, version) = split_suffix(model, '@');
        let name: Name = name.parse()?;
        let version = version.map(parse_version).transpose()?;
        let path = match path {
            Some(path) => parse_path(path)?,
            None => format!("{mount_path}/{name}"),
        };
        Ok(Self {
            name,
            version,
            path,
        })
    }

    fn into_collection(self) -> Result<Self> {
        if self.version.is_some() {
            return Err(Error::invalid(
                "a collection has no version; set spec.revision on its member",
            ));
        }

        let collection: Collection = self.name.as_str().parse()?;
        Ok(Self {
            name: collection.claim_owner().clone(),
            ..self
        })
    }

    fn overlaps(&self, other: &Self) -> bool {
        let path = Path::new(&self.path);
        let other_path = Path::new(&other.path);
        path.starts_with(other_path) || other_path.starts_with(path)
    }
}

/// Returns an annotation's trimmed value. A blank annotation counts as a missing one.
fn value_of<'a>(annotations: &'a Value, name: &str) -> Option<&'a str> {
    let text = annotations[name].as_str()?.trim();
    if text.is_empty() { None } else { Some(text) }
}

/// Splits a list at commas and white space. The punctuation of YAML and JSON lists is ignored,
/// since some people write the annotation in those forms.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace())
        .map(|item| item.trim_matches(['[', ']', '"', '\'']))
        .filter(|item| !item.is_empty() && *item != "-")
}

/// Splits `text` at the first `separator`, if there is one.
fn split_suffix(text: &str, separator: char) -> (&str, Option<&str>) {
    match text.split_once(separator) {
        Some((start, suffix)) => (start, Some(suffix)),
        None => (text, None),
    }
}

fn parse_models(text: &str, mount_path: &str) -> Result<Vec<RequestedModel>> {
    let mut models = Vec::new();
    for item in split_list(text).take(MAX_MODELS + 1) {
        models.push(RequestedModel::parse(item, mount_path)?);
    }

    if models.len() > MAX_MODELS {
        return Err(count_out_of_range());
    }

    Ok(models)
}

fn count_out_of_range() -> Error {
    Error::invalid(format!(
        "name 1 to {MAX_MODELS} models in this annotation, like \"qwen3,lora\""
    ))
}

/// No model can be mounted inside another, since the mounts are read-only.
fn check_no_overlap(models: &[&RequestedModel]) -> Result<()> {
    for (index, model) in models.iter().enumerate() {
        for earlier in &models[..index] {
            if model.overlaps(earlier) {
                return Err(Error::invalid(format!(
                    "{} at {} and {} at {} overlap; give each its own path, like {0}:/models/a",
                    earlier.name, earlier.path, model.name, model.path
                )));
            }
        }
    }
    Ok(())
}

/// Parses an absolute path to mount at.
///
/// The path goes into the wait container's arguments. It may not contain `:`, which is the
/// separator there, or `$`, since the kubelet would expand a `$(…)`.
fn parse_path(text: &str) -> Result<String> {
    if let Some(relative) = text.trim_end_matches('/').strip_prefix('/')
        && !relative.contains([':', '$'])
        && let Ok(relative) = relative.parse::<RelPath>()
    {
        return Ok(format!("/{relative}"));
    }
    Err(Error::invalid(format!(
        "{} is no place to mount; write an absolute path like /mnt/models",
        quoted(text)
    )))
}

pub fn parse_flag(annotations: &Value, name: &str) -> Result<Option<bool>> {
    match value_of(annotations, name)
        .map(str::to_ascii_lowercase)
        .as_deref()
    {
        None => Ok(None),
        Some("true") => Ok(Some(true)),
        Some("false") => Ok(Some(false)),
        _ => Err(Error::invalid(format!(
            "{name}: write \"true\" or \"false\""
        ))),
    }
}

pub fn containers_in(annotations: &Value) -> Result<Vec<String>> {
    let text = value_of(annotations, CONTAINERS).unwrap_or_default();
    let containers: Vec<_> = split_list(text)
        .take(MAX_CONTAINERS + 1)
        .map(String::from)
        .collect();
    if containers.len() > MAX_CONTAINERS {
        return Err(Error::invalid(format!(
            "{CONTAINERS}: name at most {MAX_CONTAINERS}"
        )));
    }
    Ok(containers)
}
