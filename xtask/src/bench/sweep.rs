//! Every size from 1 B to 64 MiB, in search of one that loses to UCX or falls off a cliff.

use std::fs;

use anyhow::Result;

use super::figures::{Samples, Unit, digits, markdown, size};
use super::kit::{Kit, Transport};
use super::pair::{Job, take_turns};
use super::plot::{self, Line, Panel};

/// Powers of two, and the sizes midway between them where protocols change.
fn sizes() -> Vec<usize> {
    let midway = (5..20).map(|power| 3 << (power - 1));
    let mut sizes = Vec::from_iter((0..=26).map(|power| 1 << power).chain(midway));
    sizes.sort();
    sizes
}

/// The samples of UCX, tuned UCX and Polyrail at each size.
struct Series {
    name: String,
    is_latency: bool,
    points: Vec<(usize, [Samples; 3])>,
}

impl Series {
    /// How many times faster Polyrail is than a contender, at each size.
    fn over(&self, contender: usize) -> Vec<(usize, f64)> {
        let ratio = |samples: &[Samples; 3]| samples[contender].over(&samples[2]).median();
        (self
            .points
            .iter()
            .map(|(size, samples)| (*size, ratio(samples))))
        .collect()
    }

    /// The largest cliff between neighbouring sizes of Polyrail's, and the size above it.
    ///
    /// A longer message may take longer in proportion, and no less time. The cliff is the factor
    /// by which a step lies outside those bounds.
    fn cliff(&self) -> (usize, f64) {
        let steps = self.points.windows(2).map(|pair| {
            let ((below, before), (above, after)) = (&pair[0], &pair[1]);
            let growth = after[2].over(&before[2]).median();
            let beyond_proportion = growth * *below as f64 / *above as f64;
            (*above, beyond_proportion.max(1.0 / growth).max(1.0))
        });
        steps.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default()
    }

    fn summary(&self) -> Vec<String> {
        let at = |(bytes, figure): (usize, f64)| format!("{} at {}", digits(figure), size(bytes));
        let worst = |contender| {
            let ratios = self.over(contender).into_iter();
            at(ratios
                .min_by(|a, b| a.1.total_cmp(&b.1))
                .unwrap_or_default())
        };
        let slower = self.over(0).into_iter().filter(|(_, ratio)| *ratio < 1.0);
        let slower = format!("{} of {}", slower.count(), self.points.len());
        vec![
            self.name.clone(),
            slower,
            worst(0),
            worst(1),
            at(self.cliff()),
        ]
    }

    /// Polyrail's figure and its two ratios at one size.
    fn cell(&self, index: usize) -> String {
        let (bytes, samples) = &self.points[index];
        let unit = match bytes {
            _ if self.is_latency => Unit::Time,
            ..1024 => Unit::Rate,
            _ => Unit::Bandwidth(*bytes),
        };
        let [default, tuned] = [0, 1].map(|contender| digits(self.over(contender)[index].1));
        format!("{} ({default}, {tuned})", unit.show(&samples[2]))
    }
}

pub fn tables(kit: &Kit) -> Result<String> {
    let (args, sizes) = (kit.args, sizes());
    let (mut all, mut plots) = (Vec::new(), String::new());
    for transport in Transport::BOTH {
        let contenders = [
            kit.on_ucx(transport, 2),
            kit.on_tuned_ucx(transport),
            kit.on_polyrail(&kit.polyrail, transport, 2),
        ];
        let mut panels = Vec::new();
        for (what, test) in [("latency", "latency"), ("bandwidth", "stream")] {
            let title = format!("{} {what}", transport.name());
            let mut lines = Vec::new();
            for (buffers, rewrite) in [("warm", false), ("rewritten", true)] {
                let name = format!("{title}, {buffers}");
                if !args.wants_row(&name) {
                    continue;
                }
                let jobs = Vec::from_iter(sizes.iter().map(|&size| Job::Run(test, size, rewrite)));
                let samples = take_turns(&contenders, &jobs, args.rounds, args.seconds / 5.0)?;
                let series = Series {
                    name,
                    is_latency: test == "latency",
                    points: sizes.iter().copied().zip(samples).collect(),
                };
                for (bytes, [default, tuned, ours]) in &series.points {
                    let row = format!("{}, {}", series.name, size(*bytes));
                    kit.over(&row, "UCX", default, ours);
                    kit.over(&row, "tuned UCX", tuned, ours);
                }
                lines.extend([false, true].map(|tuned| Line {
                    tuned,
                    rewritten: rewrite,
                    points: series.over(tuned.into()),
                }));
                all.push(series);
            }
            panels.extend((!lines.is_empty()).then_some(Panel { title, lines }));
        }
        if !panels.is_empty() {
            let file = format!("sweep-{}.svg", transport.name());
            fs::write(kit.folder.join(&file), plot::svg(&panels))?;
            plots += &format!("\n![Times faster than UCX at each size]({file})\n");
        }
    }
    if all.is_empty() {
        return Ok(String::new());
    }

    let rows = sizes.iter().enumerate().map(|(index, &bytes)| {
        let cells = all.iter().map(|series| series.cell(index));
        [size(bytes)].into_iter().chain(cells).collect()
    });
    let names = Vec::from_iter(all.iter().map(|series| series.name.as_str()));
    let title = "Polyrail at each size (times faster than UCX, than tuned UCX)";
    let details = markdown(title, &names, &Vec::from_iter(rows));
    fs::write(kit.folder.join("sweep.md"), details)?;

    #[rustfmt::skip]
    let headings = ["Sizes slower than UCX", "Least over UCX", "Least over tuned", "Largest cliff"];
    let rows = Vec::from_iter(all.iter().map(Series::summary));
    let table = markdown("From 1 B to 64 MiB", &headings, &rows);
    Ok(table + &plots)
}

#[cfg(test)]
mod tests {
    use super::Series;

    #[test]
    fn a_cliff_is_a_step_up_or_down_that_size_does_not_explain() {
        let cliff = |seconds: [f64; 3]| {
            let samples = seconds.map(|figure| [(); 3].map(|()| [figure].into()));
            let series = Series {
                name: String::new(),
                is_latency: true,
                points: [8, 16, 32].into_iter().zip(samples).collect(),
            };
            series.cliff()
        };
        assert_eq!(cliff([1.0, 1.0, 2.0]).1, 1.0);
        assert_eq!(cliff([1.0, 6.0, 12.0]), (16, 3.0));
        assert_eq!(cliff([4.0, 8.0, 4.0]), (32, 2.0));
    }
}
