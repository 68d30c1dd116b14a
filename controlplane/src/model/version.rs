//! The text with which a user names one version of a model.

use modelcache_manifest::{Error, Result, quoted};

/// Parses a commit or a revision, or the start of one.
pub fn parse_version(text: &str) -> Result<String> {
    let version = text.trim().to_ascii_lowercase();
    let is_hex = version.bytes().all(|byte| byte.is_ascii_hexdigit());
    if !is_hex || !(7..=64).contains(&version.len()) {
        return Err(Error::invalid(format!(
            "{} is no commit or revision; give 7 or more hex digits of one; a branch or tag \
             belongs in the model's source",
            quoted(&version)
        )));
    }
    Ok(version)
}
