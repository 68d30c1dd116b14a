//! Matches a source against a pattern of `allowedSources`.

use percent_encoding::percent_decode_str;

use crate::{Error, Result, quoted, wildcard::Wildcard};

/// It is far more than any real pattern takes. A match that needs more counts as none.
const MAX_STEPS: u64 = 1_000_000;

pub fn check(pattern: &str) -> Result<()> {
    if split(pattern.trim()).is_some() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{} has no scheme; write it like hf://owner/* or s3://bucket/*",
        quoted(pattern)
    )))
}

/// A pattern covers what it names, with every version and all that is below it. Its scheme and its
/// host are matched apart from its path, so that a `*` there cannot reach into a source's path.
pub fn matches(pattern: &str, source: &str) -> bool {
    let (Some(pattern), Some(source)) = (split(pattern.trim()), split(source)) else {
        return false;
    };
    let [scheme, host, path] = source;
    if leaves_its_folder(path) {
        return false;
    }
    let ends: &[char] = match scheme {
        "hf" | "oci" => &['/', '@', ':'],
        _ => &['/', '?'],
    };
    let prefixes = path.match_indices(ends).map(|(end, _)| &path[..end]);
    let mut prefixes = prefixes.chain([path, ""]);

    let mut steps = MAX_STEPS;
    let mut is_match =
        |pattern: &str, text: &str| Wildcard::new(pattern).matches(text, &mut steps) == Ok(true);
    let literal = |pattern: &str| pattern.replace('[', "[[]").replace('?', "[?]");
    let path_pattern = literal(pattern[2].trim_end_matches('/'));
    is_match(&literal(pattern[0]), scheme)
        && is_match(&literal(pattern[1]), host)
        && prefixes.any(|prefix| is_match(&path_pattern, prefix))
}

/// A server may decode an escaped slash before it resolves `..`.
fn leaves_its_folder(path: &str) -> bool {
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    decoded
        .split(['/', '\\', ';'])
        .any(|segment| segment == "..")
}

/// Returns the scheme, the host or owner or bucket, and the rest.
fn split(uri: &str) -> Option<[&str; 3]> {
    let (scheme, rest) = uri.split_once("://")?;
    // A repository on the Hub may have no owner.
    let ends_host = |c| c == '/' || (c == '@' && scheme == "hf");
    let (host, path) = rest.split_once(ends_host).unwrap_or((rest, ""));
    Some([scheme, host, path])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_covers_what_it_names_and_no_lookalike() {
        for (pattern, source, is_match) in [
            ("hf://Qwen/*", "hf://Qwen/Qwen3-8B@main", true),
            ("hf://Qwen/*", "hf://Qwen-fans/Qwen3-8B", false),
            ("hf://Qwen", "hf://Qwen/Qwen3-8B", true),
            ("hf://Qwen/Qwen3-8B", "hf://Qwen/Qwen3-8B/onnx@v1", true),
            ("hf://Qwen/Qwen3-8B", "hf://Qwen/Qwen3-8B-AWQ", false),
            ("hf://Qwen/Qwen3-8B@v1", "hf://Qwen/Qwen3-8B@v10", false),
            ("hf://*", "hf://gpt2@main", true),
            (" s3://approved/* ", "s3://approved", true),
            ("s3://approved/llama/", "s3://approved/llama/v1", true),
            ("s3://approved/llama", "s3://approved/llama@evil", false),
            ("s3://approved/*", "gs://approved/a", false),
            ("oci://registry:5000/m", "oci://registry:5000/m:v1", true),
            ("oci://registry", "oci://registry:5000/m:v1", false),
            ("https://*.corp/*", "https://files.corp/a?hidden-0", true),
            ("https://*.corp/*", "https://evil.example/x.corp/a", false),
            ("http://[::1]:9000", "http://[::1]:9000/a", true),
            ("*://approved/*", "https://evil/x://approved/a", false),
            ("push://*", "push://m", true),
            ("hf://gpt2", "hf://gpt2@main", true),
            ("https://h/good/*", "https://h/good/..%2Fbad/a", false),
            ("Qwen/*", "hf://Qwen/Qwen3-8B", false),
        ] {
            assert_eq!(matches(pattern, source), is_match, "{pattern} on {source}");
        }
    }
}
