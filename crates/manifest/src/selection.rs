//! The include and exclude patterns of a model, as they are stored. A [`crate::Filter`] applies
//! them.
//!
//! A pattern means the same as it does to `hf download`, which uses Python's `fnmatch`.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Warning, WarningReason, quoted, quoted_list};

const MAX_PATTERNS: usize = 256;
const MAX_PATTERN_BYTES: usize = 1024;

/// The include and exclude patterns of a model. Each list is sorted and has no duplicates, so equal
/// selections compare equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Lists", into = "Lists")]
pub struct Selection {
    pub(crate) include: Arc<[String]>,
    pub(crate) exclude: Arc<[String]>,
}

/// The serialized form of a [`Selection`].
#[derive(Serialize, Deserialize)]
struct Lists {
    include: Vec<String>,
    exclude: Vec<String>,
}

impl Selection {
    pub fn new(include: &[String], exclude: &[String]) -> Result<Self> {
        Ok(Self {
            include: normalize(include)?.into(),
            exclude: normalize(exclude)?.into(),
        })
    }

    /// Warns about patterns that match no file. The remedy is chosen for the first of them.
    pub fn warning_about(unmatched: &[String]) -> Option<Warning> {
        let first = unmatched.first()?;
        let remedy: String = if first.contains([',', '{', '|']) {
            "give each alternative as a pattern of its own".into()
        } else if !first.contains('*') {
            format!(
                "a pattern must match a whole path, as {} would",
                quoted(&format!("*{first}*"))
            )
        } else {
            "fix or remove it".into()
        };

        let message = format!(
            "no file matches the pattern {}; {remedy}",
            quoted_list(unmatched)
        );
        Some(Warning::new(WarningReason::UnmatchedPattern, message))
    }

    pub fn is_everything(&self) -> bool {
        self.include.is_empty() && self.exclude.is_empty()
    }

    pub fn include(&self) -> Vec<String> {
        self.include.to_vec()
    }

    pub fn exclude(&self) -> Vec<String> {
        self.exclude.to_vec()
    }
}

/// Escapes each `[` that is never closed, because `fnmatch` takes that for a plain character.
fn escape_open_brackets(mut rest: &str) -> String {
    let mut escaped = String::new();
    while let Some((before, after)) = rest.split_once('[') {
        escaped += before;
        escaped += "[";

        // The search for `]` skips the first member, because a set has at least one member and that
        // may itself be `]`.
        let members = after.strip_prefix('!').unwrap_or(after);
        let closing = members.char_indices().skip(1).find(|(_, c)| *c == ']');
        if let Some((end, _)) = closing {
            rest = &members[end + 1..];
            escaped += &after[..after.len() - rest.len()];
        } else {
            rest = after;
            escaped += "[]";
        }
    }
    escaped + rest
}

/// Brings a list of patterns into its stored form: sorted, without blank ones and duplicates.
fn normalize(texts: &[String]) -> Result<Vec<String>> {
    let too_large = || {
        Error::invalid(format!(
            "include and exclude each take up to {MAX_PATTERNS} patterns \
             of {MAX_PATTERN_BYTES} bytes; use wider ones"
        ))
    };
    if texts.len() > MAX_PATTERNS || texts.iter().any(|text| text.len() > MAX_PATTERN_BYTES) {
        return Err(too_large());
    }

    let mut patterns: Vec<_> = texts
        .iter()
        .map(|text| text.trim())
        .filter(|text| !text.is_empty())
        .map(normalize_pattern)
        .collect();

    // The length is checked again, because a pattern may have grown: a folder's gains a `*`. This
    // form is what is stored and sent, so it must parse again.
    if patterns
        .iter()
        .any(|pattern| pattern.len() > MAX_PATTERN_BYTES)
    {
        return Err(too_large());
    }

    patterns.sort();
    patterns.dedup();
    Ok(patterns)
}

/// Returns a pattern that means the same, with no backslash, no `**` and no unclosed `[`.
fn normalize_pattern(text: &str) -> String {
    let mut glob = text.replace('\\', "/");
    if glob.ends_with('/') {
        glob.push('*');
    }
    // `**` becomes `*`, because in `fnmatch` they are the same and both match across folders.
    while glob.contains("**") {
        glob = glob.replace("**", "*");
    }

    escape_open_brackets(&glob)
}

impl TryFrom<Lists> for Selection {
    type Error = Error;

    fn try_from(lists: Lists) -> Result<Self> {
        Self::new(&lists.include, &lists.exclude)
    }
}

impl From<Selection> for Lists {
    fn from(selection: Selection) -> Self {
        Self {
            include: selection.include(),
            exclude: selection.exclude(),
        }
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.include.is_empty(), self.exclude.is_empty()) {
            (true, true) => f.write_str("no filter"),
            (false, true) => write!(f, "include {:?}", self.include()),
            (true, false) => write!(f, "exclude {:?}", self.exclude()),
            (false, false) => write!(
                f,
                "include {:?} and exclude {:?}",
                self.include(),
                self.exclude()
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn including(patterns: &[&str]) -> Selection {
        let patterns: Vec<_> = patterns.iter().map(|text| text.to_string()).collect();
        Selection::new(&patterns, &[]).unwrap()
    }

    #[test]
    fn patterns_read_as_fnmatch_does() {
        for (pattern, path, selected) in [
            ("*.json", "a/b/c.json", true),
            ("**/*.json", "c.json", false),
            ("a**n", "a/c.json", true),
            ("onnx/", "onnx/a/b", true),
            ("onnx", "onnx/a", false),
            ("*.JSON", "c.json", false),
            ("*", ".gitattributes", true),
            ("m-[!2]?.bin", "m-13.bin", true),
            ("*.{a,b}", "x.a", false),
            ("a[1*", "a[1].bin", true),
            ("[!]", "[!]", true),
            ("[]a]x[", "]x[", true),
            ("a/*", "a\\b", true),
        ] {
            assert_eq!(
                crate::Filter::new(&including(&[pattern]))
                    .selects(path)
                    .unwrap(),
                selected,
                "{pattern} on {path}"
            );
        }
    }

    #[test]
    fn order_repeats_and_blanks_do_not_change_a_selection() {
        assert_eq!(including(&["b", " a ", "b", ""]), including(&["a", "b"]));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_accepted_parses_again_in_its_stored_form(
            text in r"(a{1018})?[a*/\\\[\]! ]{0,7}"
        ) {
            if let Ok(selection) = Selection::new(&[text], &[]) {
                prop_assert_eq!(Selection::new(&selection.include(), &[]), Ok(selection));
            }
        }
    }
}
