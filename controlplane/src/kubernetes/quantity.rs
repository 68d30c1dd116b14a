//! Parses Kubernetes quantities, such as `500m` or `2Gi`.

const DECIMAL_SUFFIXES: [&str; 6] = ["k", "M", "G", "T", "P", "E"];
const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// Returns `None` for a quantity that is malformed or negative.
pub fn parse(text: &str) -> Option<f64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let suffix = &text[digits.len()..];
    let power = |suffixes: [&str; 6], base: f64| {
        let index = suffixes.iter().position(|known| *known == suffix)?;
        Some(base.powi(index as i32 + 1))
    };
    let factor = match suffix {
        "" => 1.0,
        "m" => 0.001,
        _ => power(DECIMAL_SUFFIXES, 1000.0).or(power(BINARY_SUFFIXES, 1024.0))?,
    };
    let number: f64 = digits.parse().ok()?;
    if number >= 0.0 {
        Some(number * factor)
    } else {
        None
    }
}
