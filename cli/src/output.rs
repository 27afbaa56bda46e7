//! What every subcommand prints with. `println!` panics on a closed pipe; these do not.

use std::fmt::{self, Display};
use std::io::{self, Write};

use anyhow::{Context, Result};
use serde::Serialize;

/// Whoever read standard output has closed it, as `head` does. The command ends quietly.
#[derive(Debug)]
pub struct ReaderLeft;

impl Display for ReaderLeft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output was closed")
    }
}

impl std::error::Error for ReaderLeft {}

/// Prints `text` and a newline to standard output.
pub fn line(text: impl Display) -> Result<()> {
    match writeln!(io::stdout().lock(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        other => other.context("cannot write to standard output"),
    }
}

/// Prints `value` as indented JSON.
pub fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string_pretty(value)?)
}

/// Prints `text` to standard error, where a failure to write has nobody to be told to.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr().lock(), "{text}");
}

/// A number of bytes in the largest unit that divides it.
pub fn size(bytes: usize) -> impl Display {
    polyrail_config::Value::Size(Some(bytes as u64))
}

/// Left-aligned columns under a heading. Print it with [`line`].
pub struct Table {
    rows: Vec<Vec<String>>,
}

impl Table {
    /// A table with these column headings.
    pub fn new(headings: impl IntoIterator<Item: Display>) -> Self {
        let mut table = Self { rows: Vec::new() };
        table.row(headings);
        table
    }

    /// Appends a row. Control characters, which would break the layout, are escaped.
    pub fn row(&mut self, cells: impl IntoIterator<Item: Display>) {
        let escape = |c: char| match c.is_control() {
            true => c.escape_default().to_string(),
            false => c.to_string(),
        };
        let cell = |cell: String| cell.chars().map(escape).collect();
        self.rows
            .push(cells.into_iter().map(|c| cell(c.to_string())).collect());
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = self.rows.iter().map(Vec::len).max().unwrap_or(0);
        let widths: Vec<usize> = (0..columns)
            .map(|column| {
                let cells = self.rows.iter().filter_map(|row| row.get(column));
                cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
            })
            .collect();
        for (index, row) in self.rows.iter().enumerate() {
            let padded: String = (row.iter().zip(&widths))
                .map(|(cell, &width)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count()))
                .collect();
            let separator = if index == 0 { "" } else { "\n" };
            write!(f, "{separator}{}", padded.trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Table;

    #[test]
    fn columns_line_up_whatever_the_cells_hold() {
        let mut table = Table::new(["NAME", "COST"]);
        table.row(["5 µs", ""]);
        table.row(["two\nlines", "1"]);
        assert_eq!(table.to_string(), "NAME        COST\n5 µs\ntwo\\nlines  1");
    }
}
