//! Reports go to stdout; logs and progress go to stderr, where they take turns.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::LazyLock,
};

use indicatif::MultiProgress;
use serde::Serialize;

use crate::args::Output;

pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// A reader that has gone, as after `| head`, is no reason to fail.
pub fn print(line: impl Display) {
    let _ = BARS.suspend(|| writeln!(io::stdout(), "{line}"));
}

pub fn note(line: impl Display) {
    let _ = BARS.suspend(|| writeln!(io::stderr(), "{line}"));
}

impl Output {
    pub fn report(self, value: &impl Serialize, as_text: impl FnOnce()) {
        match self {
            Self::Json => {
                print(serde_json::to_string_pretty(value).expect("reports are plain data"))
            }
            Self::Text => as_text(),
        }
    }
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|at| {
        rows.iter()
            .map(|row| row[at].chars().count())
            .max()
            .unwrap_or(0)
    });
    for row in &rows {
        let cells: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect();
        print(cells.join("  ").trim_end());
    }
}
