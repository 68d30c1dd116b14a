//! Decodes text files that people write, such as tokens, PEM and YAML.

use crate::{Error, Result};

/// Decodes a file as UTF-8, or as the encoding that its byte-order mark names.
///
/// The error does not name the file, so the caller must add that.
pub fn decoded_text(bytes: &[u8]) -> Result<String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(Error::invalid(format!(
            "it is not valid {} text; save it as UTF-8",
            encoding.name()
        )));
    }
    Ok(text.into())
}

/// Decodes a file such as a token. Trims each line, drops blank lines, and joins the rest with
/// `\n`.
pub fn plain_text(bytes: &[u8]) -> Result<String> {
    decoded_text(bytes).map(|text| trimmed_lines(&text))
}

/// Like [`plain_text`], but replaces malformed bytes. PEM blocks are ASCII, while the comments
/// between them may be in any encoding.
pub fn pem_text(bytes: &[u8]) -> String {
    let (text, _, _) = encoding_rs::UTF_8.decode(bytes);
    trimmed_lines(&text)
}

fn trimmed_lines(text: &str) -> String {
    text.split(['\r', '\n'])
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .collect::<Vec<_>>()
        .join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        let saved = "\u{feff}  one \r\n\r\n\ttwo\r";
        let utf16 =
            |unit: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(unit).collect::<Vec<_>>();
        for bytes in [
            saved.into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
            b"one\ntwo".into(),
        ] {
            assert_eq!(plain_text(&bytes).unwrap(), "one\ntwo");
        }
    }

    #[test]
    fn bad_bytes_are_never_replaced() {
        let error = decoded_text(b"p\xe4ssword").unwrap_err();
        assert!(error.message.contains("not valid UTF-8"));

        let error = decoded_text(b"\xff\xfea\0b").unwrap_err();
        assert!(error.message.contains("not valid UTF-16LE"));
    }
}
