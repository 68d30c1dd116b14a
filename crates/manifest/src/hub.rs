//! Sources on a Hugging Face Hub: `hf://` URIs, and URLs of the Hub's website.

use std::fmt;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{
    Error, RelPath, Result, quoted, redact,
    uri::{FORMS, decode},
};

const DEFAULT_BRANCH: &str = "main";
const MAX_REVISION_BYTES: usize = 255;
/// The characters that are escaped in a canonical `hf://` URI, because they would change its
/// meaning.
const RESERVED: &AsciiSet = &CONTROLS
    .add(b'%')
    .add(b'@')
    .add(b':')
    .add(b' ')
    .add(b'?')
    .add(b'#');

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubSource {
    pub repo: String,
    /// A branch, tag or commit.
    pub revision: String,
    /// One file or folder of the repository. `None` means the entire repository.
    pub subpath: Option<RelPath>,
}

impl HubSource {
    /// `repo` and `subpath` are given as segments. `revision` and `subpath` are percent-encoded.
    fn new(repo: &[&str], revision: &str, subpath: &[&str]) -> Result<Self> {
        let name = repo.join("/");
        if repo.is_empty() || !repo.iter().all(|part| is_valid_repo_part(part)) {
            return Err(Error::invalid(format!(
                "{} is not a repository name; {FORMS}",
                quoted(&name)
            )));
        }
        if matches!(repo, ["datasets" | "spaces" | "collections", _]) {
            return Err(not_a_model(repo[0]));
        }
        if repo.len() == 1 && !subpath.is_empty() {
            return Err(Error::invalid(format!(
                "{name} lacks its owner; write hf://owner/{name}/path"
            )));
        }

        let revision = parse_revision(revision)?;
        let subpath = if subpath.is_empty() {
            None
        } else {
            Some(decode(&subpath.join("/"))?.parse()?)
        };
        Ok(Self {
            repo: name.trim_end_matches(".git").into(),
            revision,
            subpath,
        })
    }

    /// Parses `[models/]owner/model[/path][@revision]`, the Hub's `owner/model@revision/path`, or
    /// KServe's `owner/model:revision`.
    pub(crate) fn from_short(text: &str) -> Result<Self> {
        let text = text.trim_end_matches('/');
        let (location, revision) = text
            .split_once(['@', ':'])
            .unwrap_or((text, DEFAULT_BRANCH));
        let revision = revision.trim();

        let parts: Vec<_> = location.trim().trim_end_matches('/').split('/').collect();
        let parts = without_repo_type(&parts)?;
        let (repo, subpath) = parts.split_at(parts.len().min(2));

        match split_off_path(revision) {
            Some((revision, path)) if subpath.is_empty() => Self::new(repo, revision, &[path]),
            _ => Self::new(repo, revision, subpath),
        }
    }

    /// Returns the source that huggingface_hub would parse from the same text, if that differs. It
    /// is the fallback for when this source's revision does not exist.
    ///
    /// To modelcache, `@v1/onnx` names a branch, while to huggingface_hub it is the folder `onnx`
    /// at `v1`. Likewise, huggingface_hub takes `logo@2x.png` for the name of a file.
    pub fn alternative_parse(&self) -> Option<Self> {
        let is_unambiguous = self.revision == DEFAULT_BRANCH
            || self.revision.starts_with("refs/")
            || is_commit(&self.revision);
        if is_unambiguous {
            return None;
        }

        let (revision, subpath) = match &self.subpath {
            Some(subpath) => (DEFAULT_BRANCH, format!("{subpath}@{}", self.revision)),
            None => {
                let (revision, path) = self.revision.split_once('/')?;
                (revision, path.to_owned())
            }
        };
        Some(Self {
            repo: self.repo.clone(),
            revision: revision.into(),
            subpath: Some(subpath.parse().ok()?),
        })
    }

    /// Parses the URL of a page, or a download link, of the Hub's website.
    pub(crate) fn from_page(url: &Url) -> Result<Self> {
        let parts: Vec<_> = url
            .path()
            .split('/')
            .filter(|part| !part.is_empty())
            .collect();
        let parts = without_repo_type(&parts)?;

        let has_no_owner = parts.len() > 2 && is_view(parts[1]) && !is_view(parts[2]);
        let repo_length = if has_no_owner { 1 } else { parts.len().min(2) };
        let (repo, rest) = parts.split_at(repo_length);

        match rest {
            [view, "refs", kind, name, subpath @ ..] if is_view(view) => {
                Self::new(repo, &format!("refs/{kind}/{name}"), subpath)
            }
            [view, revision, subpath @ ..] if is_view(view) => Self::new(repo, revision, subpath),
            [] | ["discussions" | "tree"] => Self::new(repo, DEFAULT_BRANCH, &[]),
            _ => Err(Error::invalid(format!(
                "{} is not the page of a model or of its files; {FORMS}",
                redact(url)
            ))),
        }
    }

    /// Whether `path` is the subpath or lies under it. A source with no subpath covers every path.
    pub fn covers(&self, path: &str) -> bool {
        self.subpath.as_ref().is_none_or(|subpath| {
            path.strip_prefix(subpath.as_str())
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        })
    }
}

/// The `owner/model` by which Hub clients ask for a model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HubName(String);

crate::text_type!(HubName);

impl HubName {
    /// The repository's folder in a Hub client's cache.
    pub fn cache_folder(&self) -> String {
        format!("models--{}", self.0.replace('/', "--"))
    }
}

impl From<&HubSource> for HubName {
    fn from(source: &HubSource) -> Self {
        Self(source.repo.clone())
    }
}

impl std::str::FromStr for HubName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim();
        let parts: Vec<_> = name.split('/').collect();
        // Hub clients refuse a name with either of these pairs.
        let is_refused = name.contains("--") || name.contains("..");
        if parts.len() <= 2 && parts.into_iter().all(is_valid_repo_part) && !is_refused {
            return Ok(Self(name.into()));
        }

        Err(Error::invalid(format!(
            "{} is no name on a Hub; write owner/model",
            quoted(name)
        )))
    }
}

impl fmt::Display for HubName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Whether `text` is a full git commit id, in SHA-1 or SHA-256.
pub fn is_commit(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_valid_repo_part(part: &str) -> bool {
    (1..=96).contains(&part.len())
        && !part.starts_with('.')
        && part
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

fn parse_revision(encoded: &str) -> Result<String> {
    checked_revision(decode(encoded)?)
}

/// Validates a branch, a tag or a commit. A commit id is turned to lower case.
pub fn checked_revision(revision: String) -> Result<String> {
    let has_bad_part = revision
        .split('/')
        .any(|part| matches!(part, "" | "." | ".."));
    let has_bad_character = revision
        .chars()
        .any(|c| c.is_control() || c.is_whitespace());
    if revision.len() > MAX_REVISION_BYTES || has_bad_part || has_bad_character {
        return Err(Error::invalid(format!(
            "{} is not a revision; \
             give a branch, a tag or a commit, or leave it out for {DEFAULT_BRANCH}",
            quoted(&revision)
        )));
    }

    if is_commit(&revision) {
        Ok(revision.to_ascii_lowercase())
    } else {
        Ok(revision)
    }
}

/// Whether a segment of a page's path names a view of a repository, which a revision follows.
fn is_view(part: &str) -> bool {
    matches!(
        part,
        "tree" | "blob" | "blame" | "resolve" | "raw" | "commit" | "commits"
    )
}

/// Strips the Hub's optional `models/` from the segments of a location, and refuses `kernels/` and
/// `buckets/`.
fn without_repo_type<'a>(parts: &'a [&'a str]) -> Result<&'a [&'a str]> {
    match parts {
        ["models", _, _, ..] => Ok(&parts[1..]),
        [kind @ ("kernels" | "buckets"), _, _, ..] => Err(not_a_model(kind)),
        _ => Ok(parts),
    }
}

fn not_a_model(kind: &str) -> Error {
    Error::invalid(format!("{kind} are not supported; name a model: {FORMS}"))
}

/// Splits `revision/path`. Returns `None` if the entire text could be the name of a branch.
fn split_off_path(text: &str) -> Option<(&str, &str)> {
    let parts: Vec<_> = text.splitn(4, '/').collect();
    if let ["refs", "pr" | "convert", _, path] = parts[..] {
        let revision = &text[..text.len() - path.len() - 1];
        return Some((revision, path));
    }

    let (first, path) = text.split_once('/')?;
    let has_escaped_slash = first.to_ascii_uppercase().contains("%2F");
    let cannot_be_branch = text.len() > MAX_REVISION_BYTES || path.contains(char::is_whitespace);
    if first == DEFAULT_BRANCH || is_commit(first) || has_escaped_slash || cannot_be_branch {
        Some((first, path))
    } else {
        None
    }
}

impl fmt::Display for HubSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut location = self.repo.clone();
        let mut revision = utf8_percent_encode(&self.revision, RESERVED).to_string();
        if let Some(subpath) = &self.subpath {
            location += &format!("/{}", utf8_percent_encode(subpath.as_str(), RESERVED));
        } else if split_off_path(&revision).is_some() {
            // The slashes are escaped, or the text would parse back as a revision and a path.
            revision = revision.replace('/', "%2F");
        }

        // `models/` is spelled out if the owner is named like a type of repository.
        let parts: Vec<_> = location.split('/').collect();
        let needs_repo_type = without_repo_type(&parts) != Ok(&parts[..]);
        let repo_type = if needs_repo_type { "models/" } else { "" };

        write!(f, "hf://{repo_type}{location}")?;
        if revision != DEFAULT_BRANCH {
            write!(f, "@{revision}")?;
        }
        Ok(())
    }
}
