//! Extracts an origin's description of an error, and hides any secret in it. It does no I/O.

use std::fmt;

use base64::{Engine, prelude::BASE64_STANDARD};
use modelcache_manifest::quoted;
use reqwest::header::HeaderMap;
use serde::Deserialize;
use serde_json::Value;
use url::{Url, form_urlencoded};

const HIDDEN: &str = "[hidden]";
const MAX_CODE_BYTES: usize = 64;
const MAX_MESSAGE_BYTES: usize = 2048;
/// A shorter value is not treated as a secret, since hiding it would garble ordinary words.
const MIN_SECRET_BYTES: usize = 6;
/// This many letters and digits in a row count as a key or a signature. An AWS key's id has 20.
const MIN_KEY_BYTES: usize = 20;

const CODE_HEADERS: &[&str] = &[
    "x-error-code",
    "x-ms-error-code",
    "x-minio-error-code",
    "x-amz-error-code",
];
const MESSAGE_HEADERS: &[&str] = &[
    "x-error-message",
    "x-minio-error-desc",
    "x-amz-error-message",
];
const CODE_POINTERS: &[&str] = &[
    "/errors/0/code",
    "/error/errors/0/reason",
    "/error/code",
    "/error/status",
    "/code",
    "/error",
];
const MESSAGE_POINTERS: &[&str] = &[
    "/errors/0/message",
    "/error/message",
    "/error_description",
    "/message",
    "/detail",
    "/error",
];

/// An origin's description of an error. Either field may be empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Explanation {
    /// An identifier, such as `SlowDown`.
    pub code: String,
    pub message: String,
}

/// The fields of an XML error that are safe to read. Others, such as S3's `Token-0` and
/// `CanonicalRequest`, repeat the request's secrets.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct XmlError {
    code: String,
    message: String,
    authentication_error_detail: String,
}

impl Explanation {
    /// Takes the code and the message from the headers, or else from the body.
    pub fn read(headers: &HeaderMap, body: &[u8], secrets: &[String]) -> Self {
        let in_body = Self::from_body(body);
        let code = first_header(headers, CODE_HEADERS).unwrap_or(in_body.code);
        let message = first_header(headers, MESSAGE_HEADERS).unwrap_or(in_body.message);

        let is_safe_code = is_identifier(&code) && !secrets.contains(&code);
        // Only the first line is kept, since the others hold ids, times, and what was signed.
        let first_line = message.lines().next().unwrap_or_default().trim();
        Self {
            code: if is_safe_code { code } else { String::new() },
            message: without_secrets(first_line, secrets),
        }
    }

    fn from_body(body: &[u8]) -> Self {
        let text = String::from_utf8_lossy(body);
        let text = text.trim_start_matches('\u{feff}').trim();
        match text.chars().next() {
            Some('<') => Self::from_xml(text),
            Some('{') => Self::from_json(&serde_json::from_str(text).unwrap_or_default()),
            _ => Self {
                code: String::new(),
                message: text.into(),
            },
        }
    }

    /// Reads the errors of S3, Azure, GCS and STS. An HTML page gives an empty explanation.
    fn from_xml(text: &str) -> Self {
        let element = text.find("<Error>").map_or("", |start| &text[start..]);
        let error: XmlError = crate::xml::from_xml(element.as_bytes()).unwrap_or_default();

        // The detail is used only if it is about expiry, which Azure reports nowhere else for a
        // SAS. Other details hold a signature.
        let detail = error.authentication_error_detail;
        let is_about_time = detail.contains("time frame") || detail.contains("expir");
        Self {
            code: error.code,
            message: if is_about_time { detail } else { error.message },
        }
    }

    /// Reads the errors of registries, GCS, OAuth, the Hub and GitHub.
    fn from_json(body: &Value) -> Self {
        let code = first_string(body, CODE_POINTERS);
        let mut message = first_string(body, MESSAGE_POINTERS);
        if message == code && !code.contains(' ') {
            message.clear();
        }
        Self { code, message }
    }

    /// Whether the code or the message contains `text`, which must be in lower case.
    pub fn mentions(&self, text: &str) -> bool {
        [&self.code, &self.message]
            .iter()
            .any(|field| field.to_ascii_lowercase().contains(text))
    }
}

/// Writes a clause that continues a sentence, or nothing if the origin gave no explanation.
impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.code.as_str(), self.message.as_str()) {
            ("", "") => Ok(()),
            (code, "") => write!(f, ", saying {code}"),
            ("", message) => write!(f, ", saying {}", quoted(message)),
            (code, message) => write!(f, ", saying {code} {}", quoted(message)),
        }
    }
}

fn first_header(headers: &HeaderMap, names: &[&str]) -> Option<String> {
    let value = names.iter().find_map(|name| headers.get(*name))?;
    Some(String::from_utf8_lossy(value.as_bytes()).into_owned())
}

fn first_string(body: &Value, pointers: &[&str]) -> String {
    pointers
        .iter()
        .find_map(|pointer| body.pointer(pointer)?.as_str())
        .unwrap_or_default()
        .to_owned()
}

fn is_identifier(code: &str) -> bool {
    code.len() <= MAX_CODE_BYTES
        && code
            .bytes()
            .all(|byte| byte.is_ascii_alphabetic() || b"_.".contains(&byte))
}

/// Every value in a request that may grant access, in each form that a response may repeat it in.
pub fn secrets_of(url: &Url, headers: &HeaderMap, body: Option<&str>) -> Vec<String> {
    let mut secrets = Vec::from_iter(url.password().map(String::from));

    for form in [url.query(), body].into_iter().flatten() {
        let encoded_values = form
            .split('&')
            .filter_map(|pair| pair.splitn(2, '=').last());
        secrets.extend(encoded_values.map(String::from));
        secrets.extend(form_urlencoded::parse(form.as_bytes()).map(|(_, value)| value.into()));
    }

    for (name, value) in headers {
        if value.is_sensitive() || name == "authorization" || name == "x-amz-security-token" {
            let text = value.to_str().unwrap_or_default();
            let token = text.rsplit(' ').next().unwrap_or_default();
            secrets.extend(basic_auth_password(token));
            secrets.push(token.into());
        }
    }
    secrets
}

fn basic_auth_password(token: &str) -> Option<String> {
    let login = String::from_utf8(BASE64_STANDARD.decode(token).ok()?).ok()?;
    let (_, password) = login.split_once(':')?;
    Some(password.to_owned())
}

fn without_secrets(message: &str, secrets: &[String]) -> String {
    // Only the start is shown. Secrets are sought there in the whole text, so none is cut in two.
    let shown = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
    let mut is_secret = vec![false; shown.len()];
    for secret in secrets
        .iter()
        .filter(|secret| secret.len() >= MIN_SECRET_BYTES)
    {
        let searched = &message[..message.floor_char_boundary(shown.len() + secret.len())];
        for (start, _) in searched.match_indices(secret) {
            let end = shown.len().min(start + secret.len());
            is_secret[start.min(end)..end].fill(true);
        }
    }

    let mut text = String::new();
    for (position, character) in shown.char_indices() {
        if !is_secret[position] {
            text.push(character);
        } else if position == 0 || !is_secret[position - 1] {
            text.push_str(HIDDEN);
        }
    }

    let words: Vec<_> = text.split(' ').map(without_keys).collect();
    words.join(" ")
}

/// Hides what looks like a key or a URL's query, even if the request did not contain it.
fn without_keys(word: &str) -> String {
    if let Some((before, query)) = word.split_once('?')
        && query.contains('=')
    {
        return format!("{before}?{HIDDEN}");
    }

    let is_key =
        |run: &str| run.len() >= MIN_KEY_BYTES && run.contains(|c: char| c.is_ascii_digit());
    if word.split(|c: char| !c.is_ascii_alphanumeric()).any(is_key) {
        HIDDEN.into()
    } else {
        word.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn explained(body: &str) -> String {
        Explanation::read(&HeaderMap::new(), body.as_bytes(), &[]).to_string()
    }

    #[test]
    fn each_services_form_is_read() {
        for body in [
            "<?xml version=\"1.0\"?><Error><Code>Nope</Code>\
             <Message>No way</Message><Token-0>t</Token-0></Error>",
            "\u{feff}<Error><Code>Nope</Code><Message>No way\nRequestId:1</Message></Error>",
            "<ErrorResponse xmlns=\"x\"><Error><Code>Nope</Code>\
             <Message>No way</Message></Error></ErrorResponse>",
            r#"{"errors": [{"code": "Nope", "message": "No way", "detail": {}}]}"#,
            r#"{"error": {"code": 403, "message": "No way", "errors": [{"reason": "Nope"}]}}"#,
            r#"{"error": "Nope", "error_description": "No way"}"#,
        ] {
            assert_eq!(explained(body), ", saying Nope \"No way\"", "{body}");
        }
        for body in [
            r#"{"error": "No way"}"#,
            r#"{"message": "No way"}"#,
            "No way\r\n",
        ] {
            assert_eq!(explained(body), ", saying \"No way\"", "{body}");
        }
        assert_eq!(explained("<html><body>Forbidden</body></html>"), "");
        assert_eq!(explained("a\u{1b}[2J"), ", saying \"a\\u{1b}[2J\"");
    }

    #[test]
    fn a_secret_that_is_part_of_the_replacement_is_replaced_once() {
        let secrets = vec!["hidden".to_owned(); 100];
        assert_eq!(without_secrets("a hidden b", &secrets), "a [hidden] b");
    }

    #[test]
    fn nothing_that_was_sent_or_that_looks_like_a_key_is_repeated() {
        let url = "https://h/f?sig=sign%2Bature".parse().unwrap();
        let login = format!("Basic {}", BASE64_STANDARD.encode("me:passphrase"));
        let headers =
            HeaderMap::from_iter([(reqwest::header::AUTHORIZATION, login.parse().unwrap())]);
        let secrets = secrets_of(&url, &headers, Some("assertion=of-the-pod"));
        let echo = "sign+ature sign%2Bature passphrase of-the-pod AKIAIOSFODNN7EXAMPLE \
                    https://x/y?a=b for Llama-3.1-8B";
        assert_eq!(
            Explanation::read(&HeaderMap::new(), echo.as_bytes(), &secrets).message,
            "[hidden] [hidden] [hidden] [hidden] [hidden] https://x/y?[hidden] for Llama-3.1-8B"
        );
    }
}
