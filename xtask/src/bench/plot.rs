//! The sweep as an SVG: how many times faster than UCX, by size, on logarithmic axes.

use super::figures::size;

pub struct Panel {
    pub title: String,
    pub lines: Vec<Line>,
}

pub struct Line {
    pub tuned: bool,
    pub rewritten: bool,
    /// Sizes and ratios.
    pub points: Vec<(usize, f64)>,
}

/// The room of one panel, and the part of it inside the axes.
const CELL: (f64, f64) = (450.0, 270.0);
const AREA: (f64, f64) = (370.0, 200.0);
const LEGEND_HEIGHT: f64 = 50.0;
const LARGEST_POWER: f64 = 26.0;

fn stroke(tuned: bool, rewritten: bool) -> String {
    let colour = if tuned { "#d55e00" } else { "#0072b2" };
    let dashes = if rewritten { "5 3" } else { "none" };
    format!(r#"fill="none" stroke="{colour}" stroke-width="1.8" stroke-dasharray="{dashes}""#)
}

fn label(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{text}</text>\n")
}

pub fn svg(panels: &[Panel]) -> String {
    let width = 2.0 * CELL.0;
    let height = LEGEND_HEIGHT + panels.len().div_ceil(2) as f64 * CELL.1;
    let mut body = label(
        55.0,
        18.0,
        "start",
        "How many times faster Polyrail is than:",
    );
    for (index, text) in [
        "UCX, warm buffers",
        "UCX, rewritten buffers",
        "tuned UCX, warm",
        "tuned UCX, rewritten",
    ]
    .into_iter()
    .enumerate()
    {
        let (x, stroke) = (
            55.0 + 210.0 * index as f64,
            stroke(index > 1, index % 2 == 1),
        );
        body += &format!("<path d=\"M{x} 36h30\" {stroke}/>\n");
        body += &label(x + 36.0, 40.0, "start", text);
    }
    for (index, panel) in panels.iter().enumerate() {
        let x = 55.0 + (index % 2) as f64 * CELL.0;
        let y = LEGEND_HEIGHT + 30.0 + (index / 2) as f64 * CELL.1;
        body += &format!(
            "<g transform=\"translate({x} {y})\">\n{}</g>\n",
            draw(panel)
        );
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {height}\" \
         width=\"{width}\" height=\"{height}\" font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n"
    )
}

fn draw(panel: &Panel) -> String {
    let points = panel.lines.iter().flat_map(|line| &line.points);
    let powers = points.map(|(_, ratio)| ratio.log2());
    let lowest = powers.clone().fold(-1.0, f64::min).floor();
    let highest = powers.fold(1.0, f64::max).ceil();
    let x = |bytes: usize| (bytes as f64).log2() / LARGEST_POWER * AREA.0;
    let y = |ratio: f64| (highest - ratio.log2()) / (highest - lowest) * AREA.1;

    let mut drawn = label(AREA.0 / 2.0, -10.0, "middle", &panel.title);
    for bytes in [1, 32, 1 << 10, 32 << 10, 1 << 20, 64 << 20] {
        drawn += &format!(
            "<path d=\"M{:.1} 0v{}\" stroke=\"#ddd\"/>\n",
            x(bytes),
            AREA.1
        );
        drawn += &label(x(bytes), AREA.1 + 16.0, "middle", &size(bytes));
    }
    for power in lowest as i32..=highest as i32 {
        let (ratio, colour) = (2f64.powi(power), if power == 0 { "#000" } else { "#ddd" });
        drawn += &format!(
            "<path d=\"M0 {:.1}h{}\" stroke=\"{colour}\"/>\n",
            y(ratio),
            AREA.0
        );
        let text = match power {
            0.. => format!("{ratio}×"),
            _ => format!("1/{}×", 1.0 / ratio),
        };
        drawn += &label(-6.0, y(ratio) + 4.0, "end", &text);
    }
    for line in &panel.lines {
        let points = line.points.iter();
        let points = points.map(|&(bytes, ratio)| format!("{:.1},{:.1} ", x(bytes), y(ratio)));
        let (points, stroke) = (
            String::from_iter(points),
            stroke(line.tuned, line.rewritten),
        );
        drawn += &format!("<polyline points=\"{}\" {stroke}/>\n", points.trim_end());
    }
    drawn
}

#[cfg(test)]
mod tests {
    use super::{Line, Panel, svg};

    #[test]
    fn the_axes_stretch_to_hold_every_point() {
        let line = Line {
            tuned: false,
            rewritten: false,
            points: vec![(1, 0.25), (1 << 13, 1.0), (1 << 26, 4.0)],
        };
        let drawn = svg(&[Panel {
            title: "shm latency".to_owned(),
            lines: vec![line],
        }]);
        let corner_to_corner = "points=\"0.0,200.0 185.0,100.0 370.0,0.0\"";
        assert!(drawn.contains(corner_to_corner), "{drawn}");
    }
}
