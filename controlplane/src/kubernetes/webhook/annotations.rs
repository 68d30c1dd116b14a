//! What a pod's annotations ask for. No I/O.

use std::path::Path;

use modelcache_manifest::{Error, Name, RelPath, Result, quoted};
use serde_json::Value;

pub const MODELS: &str = "modelcache.dev/models";
pub const CONTAINERS: &str = "modelcache.dev/containers";
const MOUNT_PATH: &str = "modelcache.dev/mount-path";
const HUB_CACHE: &str = "modelcache.dev/hub-cache";
const MAX_MODELS: usize = 64;
const MAX_CONTAINERS: usize = 256;

pub struct Annotations {
    pub models: Vec<ModelAnnotation>,
    pub group: Option<Name>,
    /// Empty means every container that is not an init container.
    pub containers: Vec<String>,
    pub has_hub_cache: bool,
}

/// `name[@commit or revision][:/path]`
pub struct ModelAnnotation {
    pub name: Name,
    pub version: Option<String>,
    pub path: String,
}

/// People write lists with commas, spaces or lines, and some as in YAML or JSON.
fn items(text: &str) -> impl Iterator<Item = &str> {
    let items = text
        .split(|c: char| c == ',' || c.is_whitespace())
        .map(|item| item.trim_matches(['[', ']', '"', '\'']));
    items.filter(|item| !["", "-"].contains(item))
}

/// The kubelet would expand a `$(…)` in the init container's arguments.
fn folder(text: &str) -> Result<String> {
    let inner = text
        .trim_end_matches('/')
        .strip_prefix('/')
        .filter(|inner| !inner.contains([':', '$']));
    let refusal = || {
        Error::invalid(format!(
            "{} is no place to mount; write an absolute path like /mnt/models",
            quoted(text)
        ))
    };
    Ok(format!(
        "/{}",
        inner
            .and_then(|inner| inner.parse::<RelPath>().ok())
            .ok_or_else(refusal)?
    ))
}

impl ModelAnnotation {
    fn parse(text: &str, parent: &str) -> Result<Self> {
        if text.contains("://")
            || text
                .split(':')
                .next()
                .is_some_and(|name| name.contains('/'))
        {
            return Err(Error::invalid(
                "it names a source; give the name of that source's CachedModel",
            ));
        }
        let (model, path) = text
            .split_once(':')
            .map_or((text, None), |(model, path)| (model, Some(path)));
        let (name, version) = model.split_once('@').map_or((model, None), |(name, it)| {
            (name, Some(it.to_ascii_lowercase()))
        });
        let name: Name = name.parse()?;
        if let Some(version) = version.as_ref().filter(|it| {
            !(7..=64).contains(&it.len()) || !it.bytes().all(|byte| byte.is_ascii_hexdigit())
        }) {
            let remedy =
                "give 7 or more hex digits of one; a branch or tag belongs in the model's source";
            return Err(Error::invalid(format!(
                "{} is no commit or revision; {remedy}",
                quoted(version)
            )));
        }
        Ok(Self {
            path: path.map_or_else(|| Ok(format!("{parent}/{name}")), folder)?,
            name,
            version,
        })
    }
}

impl Annotations {
    pub fn parse(annotations: &Value) -> Result<Self> {
        let text = |name: &str| {
            annotations[name]
                .as_str()
                .map(str::trim)
                .filter(|text| !text.is_empty())
        };
        let about = |name: &'static str| move |error: Error| error.about(name);
        let parent =
            folder(text(MOUNT_PATH).unwrap_or("/mnt/models")).map_err(about(MOUNT_PATH))?;
        let models = items(text(MODELS).unwrap_or_default())
            .take(MAX_MODELS + 1)
            .map(|item| ModelAnnotation::parse(item, &parent));
        let models = models
            .collect::<Result<Vec<_>>>()
            .and_then(apart)
            .map_err(about(MODELS))?;
        let has_hub_cache = match text(HUB_CACHE).map(str::to_ascii_lowercase).as_deref() {
            None | Some("true") => true,
            Some("false") => false,
            Some(_) => {
                return Err(Error::invalid(format!(
                    "{HUB_CACHE}: write \"true\" or \"false\""
                )));
            }
        };
        let containers = items(text(CONTAINERS).unwrap_or_default()).take(MAX_CONTAINERS + 1);
        let containers: Vec<_> = containers.map(String::from).collect();
        if containers.len() > MAX_CONTAINERS {
            return Err(Error::invalid(format!(
                "{CONTAINERS}: name at most {MAX_CONTAINERS}"
            )));
        }
        let group = crate::kubernetes::names::GROUP;
        Ok(Self {
            models,
            group: text(group)
                .map(str::parse)
                .transpose()
                .map_err(about(group))?,
            containers,
            has_hub_cache,
        })
    }
}

/// A mount is read-only, so no other can go inside it.
fn apart(models: Vec<ModelAnnotation>) -> Result<Vec<ModelAnnotation>> {
    if !(1..=MAX_MODELS).contains(&models.len()) {
        return Err(Error::invalid(format!(
            "name 1 to {MAX_MODELS} models in this annotation, like \"qwen3,lora\""
        )));
    }
    for (index, wish) in models.iter().enumerate() {
        let is_inside =
            |a: &ModelAnnotation, b: &ModelAnnotation| Path::new(&a.path).starts_with(&b.path);
        if let Some(other) = models[..index]
            .iter()
            .find(|other| is_inside(wish, other) || is_inside(other, wish))
        {
            let message = format!(
                "{} at {} and {} at {} overlap; give each its own path, like {0}:/models/a",
                other.name, other.path, wish.name, wish.path
            );
            return Err(Error::invalid(message));
        }
    }
    Ok(models)
}
