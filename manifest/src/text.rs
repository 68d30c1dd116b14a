/// The text of a file that a person made. PowerShell writes UTF-16, and editors add a byte-order mark.
pub fn decoded_text(bytes: &[u8]) -> String {
    let wide = |pairs: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&pairs.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into(),
    }
}

/// The same without indentation, blank lines and other line ends, as for a token or a certificate.
pub fn plain_text(bytes: &[u8]) -> String {
    decoded_text(bytes)
        .split(['\r', '\n'])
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
        let wide = |unit: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(unit).collect::<Vec<_>>();
        for bytes in [saved.into(), wide(u16::to_le_bytes), wide(u16::to_be_bytes), b"one\ntwo".into()] {
            assert_eq!(plain_text(&bytes), "one\ntwo");
        }
    }
}
