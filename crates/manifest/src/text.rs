use crate::{Error, Result};

/// The text of a file that a person made: UTF-8, or whatever its byte-order mark says. The caller names the file.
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

/// The same without indentation, blank lines and other line ends, as for a token.
pub fn plain_text(bytes: &[u8]) -> Result<String> {
    decoded_text(bytes).map(|text| trimmed_lines(&text))
}

/// The same for PEM. Its blocks are ASCII, and the comments between them may be in any encoding.
pub fn pem_text(bytes: &[u8]) -> String {
    trimmed_lines(&encoding_rs::UTF_8.decode(bytes).0)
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
        let wide =
            |unit: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(unit).collect::<Vec<_>>();
        for bytes in [
            saved.into(),
            wide(u16::to_le_bytes),
            wide(u16::to_be_bytes),
            b"one\ntwo".into(),
        ] {
            assert_eq!(plain_text(&bytes).unwrap(), "one\ntwo");
        }
    }

    #[test]
    fn bad_bytes_are_never_replaced() {
        assert!(
            decoded_text(b"p\xe4ssword")
                .unwrap_err()
                .message
                .contains("not valid UTF-8")
        );
        assert!(
            decoded_text(b"\xff\xfea\0b")
                .unwrap_err()
                .message
                .contains("not valid UTF-16LE")
        );
    }
}
