//! Medians, ratios and units, and the Markdown that holds them.

/// One figure from each round.
#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, figure: f64) {
        self.0.push(figure);
    }

    fn sorted(&self) -> Vec<f64> {
        let mut figures = self.0.clone();
        figures.sort_by(f64::total_cmp);
        figures
    }

    pub fn median(&self) -> f64 {
        let figures = self.sorted();
        (figures[(figures.len() - 1) / 2] + figures[figures.len() / 2]) / 2.0
    }

    /// Each round's figure divided by `other`'s in the same round.
    pub fn over(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(a, b)| a / b).collect())
    }

    /// The median and the range.
    pub fn spread(&self) -> String {
        let figures = self.sorted();
        let [median, least, most] =
            [self.median(), figures[0], figures[figures.len() - 1]].map(digits);
        format!("{median} ({least}–{most})")
    }
}

impl<const N: usize> From<[f64; N]> for Samples {
    fn from(figures: [f64; N]) -> Self {
        Self(figures.to_vec())
    }
}

/// The geometric mean of some ratios' medians.
pub fn mean<'a>(ratios: impl IntoIterator<Item = &'a Samples>) -> f64 {
    let logarithms = Vec::from_iter(ratios.into_iter().map(|ratio| ratio.median().ln()));
    (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp()
}

/// About three significant digits.
pub fn digits(figure: f64) -> String {
    let decimals = match figure.abs() {
        99.95.. => 0,
        9.995.. => 1,
        _ => 2,
    };
    format!("{figure:.decimals$}")
}

/// A number of bytes in the largest unit that divides it.
pub fn size(bytes: usize) -> String {
    match bytes.trailing_zeros() {
        20.. => format!("{} MiB", bytes >> 20),
        10.. => format!("{} KiB", bytes >> 10),
        _ => format!("{bytes} B"),
    }
}

/// How the seconds that one message takes are shown.
#[derive(Clone, Copy)]
pub enum Unit {
    Time,
    Rate,
    /// For messages of this size.
    Bandwidth(usize),
}

impl Unit {
    pub fn show(self, samples: &Samples) -> String {
        let seconds = samples.median();
        let (figure, unit) = match self {
            Self::Time if seconds < 1e-6 => (seconds * 1e9, "ns"),
            Self::Time if seconds < 1e-3 => (seconds * 1e6, "µs"),
            Self::Time => (seconds * 1e3, "ms"),
            Self::Rate => (1e-6 / seconds, "M/s"),
            Self::Bandwidth(size) => (size as f64 * 1e-9 / seconds, "GB/s"),
        };
        format!("{} {unit}", digits(figure))
    }
}

/// A goal, and whether it was met.
pub fn goal(goal: impl std::fmt::Display, is_met: bool) -> String {
    format!("{goal}{}", if is_met { "" } else { ", short" })
}

/// A titled table whose first column holds names. It is empty if there are no rows.
pub fn markdown(title: &str, headings: &[&str], rows: &[Vec<String>]) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let lines = rows.iter().map(|row| format!("| {} |\n", row.join(" | ")));
    format!(
        "\n### {title}\n\n| | {} |\n|---|{}\n{}",
        headings.join(" | "),
        "--:|".repeat(headings.len()),
        String::from_iter(lines),
    )
}

#[cfg(test)]
mod tests {
    use super::{Samples, Unit, size};

    #[test]
    fn a_ratio_is_the_median_of_ratios_not_the_ratio_of_medians() {
        let (theirs, ours) = ([4.0, 2.0, 12.0], [1.0, 2.0, 4.0]);
        let ratios = Samples::from(theirs).over(&ours.into());
        assert_eq!(ratios.spread(), "3.00 (1.00–4.00)");
    }

    #[test]
    fn seconds_are_shown_in_the_rows_unit() {
        let show = |unit: Unit, seconds| unit.show(&[seconds].into());
        assert_eq!(show(Unit::Time, 124e-9), "124 ns");
        assert_eq!(show(Unit::Time, 11.7e-6), "11.7 µs");
        assert_eq!(show(Unit::Rate, 50e-9), "20.0 M/s");
        assert_eq!(show(Unit::Bandwidth(1 << 20), 1e-3), "1.05 GB/s");
        assert_eq!(
            [1536, 3072, 1 << 26].map(size),
            ["1536 B", "3 KiB", "64 MiB"]
        );
    }
}
