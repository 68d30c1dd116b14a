//! Figures beside their targets, as Markdown.

use std::fmt;

use crate::verdict;

pub struct Table(String);

fn time(seconds: f64) -> String {
    if seconds < 0.01 {
        format!("{:.0} µs", seconds * 1e6)
    } else {
        format!("{seconds:.2} s")
    }
}

impl Table {
    pub fn new(title: &str) -> Self {
        Self(format!(
            "| {title} | Measure | modelcache | The other | Ratio | Target | |\n|---|---|---|---|---|---|---|\n"
        ))
    }

    fn row(&mut self, cells: [&str; 6], is_met: bool) {
        self.0 += &format!("| {} | {} |\n", cells.join(" | "), verdict(is_met));
    }

    pub fn at_most(&mut self, work: &str, peer: &str, [ours, theirs]: [f64; 2], most: f64) {
        let measure = format!("time, against {peer}");
        let ratio = ours / theirs;
        self.row(
            [
                work,
                &measure,
                &time(ours),
                &time(theirs),
                &format!("{ratio:.2}"),
                &format!("at most {most}"),
            ],
            ratio <= most,
        );
    }

    pub fn faster(&mut self, work: &str, peer: &str, [ours, theirs]: [f64; 2], least: f64) {
        let measure = format!("speed, against {peer}");
        let ratio = theirs / ours;
        self.row(
            [
                work,
                &measure,
                &time(ours),
                &time(theirs),
                &format!("{ratio:.2}"),
                &format!("at least {least}"),
            ],
            ratio >= least,
        );
    }

    pub fn under(&mut self, work: &str, measure: &str, (figure, unit): (f64, &str), most: f64) {
        let digits = if figure < 10.0 { 2 } else { 0 };
        self.row(
            [
                work,
                measure,
                &format!("{figure:.digits$} {unit}"),
                "",
                "",
                &format!("under {most} {unit}"),
            ],
            figure < most,
        );
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
