//! Formats the results of the benchmark as Markdown.
//!
//! A report has two forms. The benchmark's own output shows each figure's target, and whether it
//! was met. The page docs/performance.md shows only the figures.

/// Where a report is written.
#[derive(Clone, Copy)]
pub enum Destination {
    /// The benchmark's own output, which has targets and verdicts.
    Stdout,
    /// The page docs/performance.md, which has neither.
    Page,
}

/// The results of one part of the benchmark.
pub struct Report {
    pub table: Option<Table>,
    /// The sentences that follow the table. They go into the page, so they must name no target.
    pub note: String,
}

impl Report {
    /// Returns the table, then the note, and then a sentence that names the machine.
    pub fn render(&self, destination: Destination, machine: &str) -> String {
        let mut markdown = String::new();
        if let Some(table) = &self.table {
            markdown += &table.render(destination);
            markdown.push('\n');
        }
        markdown += &format!("{} Measured on {machine}.\n", self.note);
        markdown
    }
}

/// What a row's figure should be, and whether it is.
pub struct Target {
    /// For example, "at most 1.25".
    pub description: String,
    pub is_met: bool,
}

impl Target {
    fn verdict(&self) -> &'static str {
        if self.is_met { "met" } else { "**missed**" }
    }
}

/// The seconds that modelcache took for some work, and the seconds that it is compared with.
#[derive(Clone, Copy)]
pub struct Times {
    pub ours: f64,
    pub other: f64,
}

/// A table of figures, in which each row may have a target.
pub struct Table {
    headers: Vec<String>,
    rows: Vec<Row>,
}

struct Row {
    cells: Vec<String>,
    target: Option<Target>,
}

impl Table {
    pub fn new(headers: &[&str]) -> Self {
        Self {
            headers: headers.iter().map(|header| header.to_string()).collect(),
            rows: Vec::new(),
        }
    }

    /// Creates a table for the rows of [`Self::add_time_ratio`], [`Self::add_speed_ratio`] and
    /// [`Self::add_figure`].
    pub fn comparison(title: &str) -> Self {
        Self::new(&[title, "Measure", "modelcache", "The other", "Ratio"])
    }

    /// Adds a row. If it has fewer cells than the table has columns, the last columns stay empty.
    pub fn add_row(&mut self, cells: Vec<String>, target: Option<Target>) {
        self.rows.push(Row { cells, target });
    }

    /// Adds a row whose ratio is modelcache's time divided by the other's, so lower is better.
    pub fn add_time_ratio(&mut self, work: &str, other: &str, times: Times, max_ratio: f64) {
        let measure = format!("time, against {other}");
        let ratio = times.ours / times.other;
        let target = Target {
            description: format!("at most {max_ratio}"),
            is_met: ratio <= max_ratio,
        };
        self.add_times(work, &measure, times, format!("{ratio:.2}"), target);
    }

    /// Adds a row whose ratio is the other's time divided by modelcache's, so higher is better.
    pub fn add_speed_ratio(&mut self, work: &str, other: &str, times: Times, min_ratio: f64) {
        let measure = format!("speed, against {other}");
        let ratio = times.other / times.ours;
        let target = Target {
            description: format!("at least {min_ratio}"),
            is_met: ratio >= min_ratio,
        };
        self.add_times(work, &measure, times, format!("{ratio:.2}"), target);
    }

    /// Adds a row with both times, and the figure that is made of them.
    pub fn add_times(
        &mut self,
        work: &str,
        measure: &str,
        times: Times,
        figure: String,
        target: Target,
    ) {
        let cells = vec![
            work.to_owned(),
            measure.to_owned(),
            format_seconds(times.ours),
            format_seconds(times.other),
            figure,
        ];
        self.add_row(cells, Some(target));
    }

    /// Adds a row with a figure of modelcache alone, whose target is to stay under `limit`.
    pub fn add_figure(&mut self, work: &str, measure: &str, figure: f64, unit: &str, limit: f64) {
        let decimals = if figure < 10.0 { 2 } else { 0 };
        let cells = vec![
            work.to_owned(),
            measure.to_owned(),
            format!("{figure:.decimals$} {unit}"),
            String::new(),
            String::new(),
        ];
        let target = Target {
            description: format!("under {limit} {unit}"),
            is_met: figure < limit,
        };
        self.add_row(cells, Some(target));
    }

    fn render(&self, destination: Destination) -> String {
        let mut markdown = self.render_line(&self.headers, " Target | |", destination);

        let columns = match destination {
            Destination::Stdout => self.headers.len() + 2,
            Destination::Page => self.headers.len(),
        };
        markdown += &format!("|{}\n", "---|".repeat(columns));

        for row in &self.rows {
            let target_cells = match &row.target {
                Some(target) => format!(" {} | {} |", target.description, target.verdict()),
                None => " | |".to_owned(),
            };
            markdown += &self.render_line(&row.cells, &target_cells, destination);
        }
        markdown
    }

    /// Renders one line of the table. `target_cells` is the Markdown of the line's target and
    /// verdict, which the page leaves out.
    fn render_line(
        &self,
        cells: &[String],
        target_cells: &str,
        destination: Destination,
    ) -> String {
        let mut rendered: Vec<String> = cells.iter().map(|cell| format!(" {cell} |")).collect();
        rendered.resize(self.headers.len(), " |".to_owned());
        if matches!(destination, Destination::Stdout) {
            rendered.push(target_cells.to_owned());
        }
        format!("|{}\n", rendered.concat())
    }
}

fn format_seconds(seconds: f64) -> String {
    if seconds < 0.01 {
        format!("{:.0} µs", seconds * 1e6)
    } else {
        format!("{seconds:.2} s")
    }
}
