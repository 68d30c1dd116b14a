//! An origin's own words for an error, without the secrets that it may repeat. No I/O.

use std::fmt;

use base64::{Engine, prelude::BASE64_STANDARD};
use modelcache_manifest::quoted;
use reqwest::header::HeaderMap;
use serde::Deserialize;
use serde_json::Value;
use url::{Url, form_urlencoded};

const HIDDEN: &str = "[hidden]";
const MAX_CODE_BYTES: usize = 64;
/// A shorter value is no secret, and hiding it would garble ordinary words.
const LEAST_SECRET_BYTES: usize = 6;
/// This many letters and digits in a row are taken for a key or a signature. An AWS key's id has 20.
const LEAST_KEY_BYTES: usize = 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Explanation {
    /// One word, such as `SlowDown`. It may be empty, as the message may.
    pub code: String,
    pub message: String,
}

/// Only these fields are read. Others, such as S3's `Token-0` and `CanonicalRequest`, repeat the request's secrets.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct XmlError {
    code: String,
    message: String,
    authentication_error_detail: String,
}

impl Explanation {
    pub fn read(headers: &HeaderMap, body: &[u8], secrets: &[String]) -> Self {
        let header = |names: &[&str]| {
            let value = names.iter().find_map(|name| headers.get(*name))?;
            Some(String::from_utf8_lossy(value.as_bytes()).into_owned())
        };
        let text = String::from_utf8_lossy(body);
        let text = text.trim_start_matches('\u{feff}').trim();
        let in_body = match text.chars().next() {
            Some('<') => Self::of_xml(text),
            Some('{') => Self::of_json(&serde_json::from_str(text).unwrap_or_default()),
            _ => Self {
                code: String::new(),
                message: text.into(),
            },
        };
        let code = header(&[
            "x-error-code",
            "x-ms-error-code",
            "x-minio-error-code",
            "x-amz-error-code",
        ]);
        let code = code.unwrap_or(in_body.code);
        let message = header(&[
            "x-error-message",
            "x-minio-error-desc",
            "x-amz-error-message",
        ]);
        let message = message.unwrap_or(in_body.message);
        let is_word = code.len() <= MAX_CODE_BYTES
            && code
                .bytes()
                .all(|byte| byte.is_ascii_alphabetic() || b"_.".contains(&byte))
            && !secrets.contains(&code);
        // Further lines hold ids, times, and what was signed.
        let first_line = message.lines().next().unwrap_or_default().trim();
        Self {
            code: if is_word { code } else { String::new() },
            message: without_secrets(first_line, secrets),
        }
    }

    /// S3, Azure, GCS and STS. A web page gives nothing.
    fn of_xml(text: &str) -> Self {
        let element = text.find("<Error>").map_or("", |start| &text[start..]);
        let error: XmlError = crate::bucket::from_xml(element.as_bytes()).unwrap_or_default();
        // Azure says only in the detail that a SAS has run out. Other details hold a signature.
        let detail = error.authentication_error_detail;
        let is_about_time = detail.contains("time frame") || detail.contains("expir");
        Self {
            code: error.code,
            message: if is_about_time { detail } else { error.message },
        }
    }

    /// Registries, GCS, OAuth, the Hub and GitHub.
    fn of_json(body: &Value) -> Self {
        let first = |pointers: &[&str]| {
            pointers
                .iter()
                .find_map(|pointer| body.pointer(pointer)?.as_str())
                .unwrap_or_default()
                .to_owned()
        };
        let code = first(&[
            "/errors/0/code",
            "/error/errors/0/reason",
            "/error/code",
            "/error/status",
            "/code",
            "/error",
        ]);
        let message = first(&[
            "/errors/0/message",
            "/error/message",
            "/error_description",
            "/message",
            "/detail",
            "/error",
        ]);
        Self {
            message: if message == code && !code.contains(' ') {
                String::new()
            } else {
                message
            },
            code,
        }
    }

    /// Whether the code or the message has this text, which is given in lower case.
    pub fn mentions(&self, text: &str) -> bool {
        [&self.code, &self.message]
            .iter()
            .any(|said| said.to_ascii_lowercase().contains(text))
    }
}

/// It continues a sentence, and is empty if the origin said nothing.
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

/// All that a request holds which may grant access, in each form that an answer may repeat it in.
pub fn secrets_of(url: &Url, headers: &HeaderMap, body: Option<&str>) -> Vec<String> {
    let mut secrets = Vec::from_iter(url.password().map(String::from));
    for form in [url.query(), body].into_iter().flatten() {
        secrets.extend(
            form.split('&')
                .filter_map(|pair| pair.splitn(2, '=').last())
                .map(String::from),
        );
        secrets.extend(form_urlencoded::parse(form.as_bytes()).map(|(_, value)| value.into()));
    }
    for (name, value) in headers {
        if value.is_sensitive() || name == "authorization" || name == "x-amz-security-token" {
            let token = value
                .to_str()
                .unwrap_or_default()
                .rsplit(' ')
                .next()
                .unwrap_or_default();
            let login = BASE64_STANDARD
                .decode(token)
                .ok()
                .and_then(|pair| String::from_utf8(pair).ok());
            secrets.extend(login.and_then(|login| Some(login.split_once(':')?.1.to_owned())));
            secrets.push(token.into());
        }
    }
    secrets
}

fn without_secrets(message: &str, secrets: &[String]) -> String {
    let mut secrets: Vec<_> = secrets
        .iter()
        .filter(|secret| secret.len() >= LEAST_SECRET_BYTES)
        .collect();
    // One may be part of another.
    secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    let message = secrets
        .into_iter()
        .fold(message.to_owned(), |text, secret| {
            text.replace(secret, HIDDEN)
        });
    message
        .split(' ')
        .map(without_keys)
        .collect::<Vec<_>>()
        .join(" ")
}

/// Hides what we did not send, but what looks like a key or like a URL's query.
fn without_keys(word: &str) -> String {
    if let Some((before, _)) = word
        .split_once('?')
        .filter(|(_, query)| query.contains('='))
    {
        return format!("{before}?{HIDDEN}");
    }
    let is_key =
        |run: &str| run.len() >= LEAST_KEY_BYTES && run.contains(|c: char| c.is_ascii_digit());
    if word.split(|c: char| !c.is_ascii_alphanumeric()).any(is_key) {
        HIDDEN.into()
    } else {
        word.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn said(body: &str) -> String {
        Explanation::read(&HeaderMap::new(), body.as_bytes(), &[]).to_string()
    }

    #[test]
    fn each_services_form_is_read() {
        for body in [
            "<?xml version=\"1.0\"?><Error><Code>Nope</Code><Message>No way</Message><Token-0>t</Token-0></Error>",
            "\u{feff}<Error><Code>Nope</Code><Message>No way\nRequestId:1</Message></Error>",
            "<ErrorResponse xmlns=\"x\"><Error><Code>Nope</Code><Message>No way</Message></Error></ErrorResponse>",
            r#"{"errors": [{"code": "Nope", "message": "No way", "detail": {}}]}"#,
            r#"{"error": {"code": 403, "message": "No way", "errors": [{"reason": "Nope"}]}}"#,
            r#"{"error": "Nope", "error_description": "No way"}"#,
        ] {
            assert_eq!(said(body), ", saying Nope \"No way\"", "{body}");
        }
        for body in [
            r#"{"error": "No way"}"#,
            r#"{"message": "No way"}"#,
            "No way\r\n",
        ] {
            assert_eq!(said(body), ", saying \"No way\"", "{body}");
        }
        assert_eq!(said("<html><body>Forbidden</body></html>"), "");
        assert_eq!(said("a\u{1b}[2J"), ", saying \"a\\u{1b}[2J\"");
    }

    #[test]
    fn nothing_that_was_sent_or_that_looks_like_a_key_is_repeated() {
        let url = "https://h/f?sig=sign%2Bature".parse().unwrap();
        let login = format!("Basic {}", BASE64_STANDARD.encode("me:passphrase"));
        let headers =
            HeaderMap::from_iter([(reqwest::header::AUTHORIZATION, login.parse().unwrap())]);
        let secrets = secrets_of(&url, &headers, Some("assertion=of-the-pod"));
        let echo = "sign+ature sign%2Bature passphrase of-the-pod AKIAIOSFODNN7EXAMPLE https://x/y?a=b for Llama-3.1-8B";
        assert_eq!(
            Explanation::read(&HeaderMap::new(), echo.as_bytes(), &secrets).message,
            "[hidden] [hidden] [hidden] [hidden] [hidden] https://x/y?[hidden] for Llama-3.1-8B"
        );
    }
}
