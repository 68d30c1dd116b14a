//! Validates the names that pods mount in a model's folder. A tenant chooses them through
//! `subPath`, and they become paths on the node.

use crate::CURRENT;

/// The prefix of the link that a pod mounts if it was admitted before any revision had arrived. It
/// must not change, because existing pods keep that name.
pub const FIRST_PREFIX: &str = "first-";
const MAX_FILE_NAME_BYTES: usize = 255;

fn is_lower_case_hex(text: &str) -> bool {
    text.bytes()
        .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether `name` is [`FIRST_PREFIX`] followed by eight hex digits.
pub fn is_first(name: &str) -> bool {
    name.strip_prefix(FIRST_PREFIX)
        .is_some_and(|id| id.len() == 8 && is_lower_case_hex(id))
}

/// Whether a pod can ask for a revision by this name: `current`, a `first-` link, a revision, or a
/// commit or a prefix of one.
pub fn is_mountable(name: &str) -> bool {
    let is_revision_or_commit = (12..=64).contains(&name.len()) && is_lower_case_hex(name);
    name == CURRENT || is_first(name) || is_revision_or_commit
}

/// Whether `name` is one plain file name. This is wider than [`is_mountable`], because release
/// 0.1.0 made links of any such name, and pods may still mount those.
pub fn is_safe(name: &str) -> bool {
    (1..=MAX_FILE_NAME_BYTES).contains(&name.len())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_forms_are_mountable_and_each_is_a_safe_file_name() {
        for name in ["current", "first-0123abcd", "0123456789ab", &"a".repeat(64)] {
            assert!(is_mountable(name) && is_safe(name), "{name}");
        }
        for name in [
            "first-",
            "first-x",
            "first-0123abcde",
            "0123456789a",
            "0123456789AB",
            &"a".repeat(65),
        ] {
            assert!(!is_mountable(name) && is_safe(name), "{name}");
        }
        for name in [
            "",
            "..",
            "a/b",
            "first-x_y",
            "first-0123abcé",
            "progress.txt",
            &"a".repeat(256),
        ] {
            assert!(!is_mountable(name) && !is_safe(name), "{name}");
        }
    }
}
