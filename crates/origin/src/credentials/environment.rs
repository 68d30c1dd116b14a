//! Reads this process's variables, and the files that they name.

use std::{env, fs, io::ErrorKind, path::PathBuf};

use modelcache_manifest::{Result, pem_text, plain_text};

use super::{Credentials, names::CA};

/// An environment variable's value, unless it is unset or empty.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Expands `~` and `$NAME` in a path, as boto3 and huggingface_hub do.
pub fn expand_path(path: &str) -> PathBuf {
    shellexpand::full_with_context_no_errors(path, || variable("HOME"), variable)
        .into_owned()
        .into()
}

/// The path in an environment variable, expanded if it is valid UTF-8.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    let given = env::var_os(name).filter(|value| !value.is_empty())?;
    match given.to_str() {
        Some(text) => Some(expand_path(text)),
        None => Some(PathBuf::from(&given)),
    }
}

pub fn in_home(name: &str) -> Option<PathBuf> {
    Some(path_variable("HOME")?.join(name))
}

/// Parses the file at `configured`, or else the one at `default`. An unreadable file is skipped
/// with a warning, except that the default one may be missing without one.
pub fn read_file<T>(
    configured: Option<PathBuf>,
    default: Option<PathBuf>,
    parse: impl Fn(&[u8]) -> Result<T>,
) -> Result<Option<T>> {
    let is_expected = configured.is_some();
    let Some(path) = configured.or(default) else {
        return Ok(None);
    };

    match fs::read(&path) {
        Ok(content) => parse(&content)
            .map(Some)
            .map_err(|error| error.about(path.display())),
        Err(error) => {
            if is_expected || error.kind() != ErrorKind::NotFound {
                tracing::warn!("going on without {}: {error}", path.display());
            }
            Ok(None)
        }
    }
}

/// Reads a file's text as the value of the credential `name`.
pub fn from_file(
    name: &str,
    configured: Option<PathBuf>,
    default: Option<PathBuf>,
) -> Result<Credentials> {
    let parse = |content: &[u8]| {
        if name == CA {
            Ok(pem_text(content))
        } else {
            plain_text(content)
        }
    };
    let text = read_file(configured, default, parse)?;
    Ok(Credentials::new(text.map(|text| (name.into(), text))))
}
