//! The picture: a panel for each NUMA node with a card for each host bridge, then the matrix.

use polyrail_topology::{DeviceKind, PathClass, Topology};

use super::outline::{LEGEND, Outline, Section, Tree, cell};

const MARGIN: usize = 20;
const GAP: usize = 10;
const ROW: usize = 22;
const INDENT: usize = 16;
/// The widest that a character of the 12-pixel monospace font gets, in tenths of a pixel.
const CHARACTER_TENTHS: usize = 73;
const LONGEST_ROW_TEXT: usize = 48;
const LEAST_WIDTH: usize = 900;
const CELL_WIDTH: usize = 37;
const CELL_HEIGHT: usize = 18;
const LABEL_WIDTH: usize = 50;

const INK: &str = "#1f2933";
const FAINT: &str = "#616e7c";
const LINE: &str = "#b8c2cc";

pub fn draw(topology: &Topology, all: bool) -> String {
    let outline = Outline::of(topology);
    let sections = outline.sections();
    let trees = || sections.iter().flat_map(|section| &section.trees);
    let card_width = trees().map(card_width).max().unwrap_or(0);
    let matrix_width = LABEL_WIDTH + outline.matrix_devices(all).len() * CELL_WIDTH;
    let abreast = sections
        .iter()
        .map(|section| section.trees.len())
        .max()
        .unwrap_or(0)
        .clamp(1, 4);
    let width = LEAST_WIDTH
        .max(matrix_width)
        .max(GAP + abreast * (card_width + GAP));

    let mut canvas = Canvas {
        body: String::new(),
        y: MARGIN,
        width,
    };
    canvas.heading(&outline.summary());
    for section in &sections {
        canvas.section(section, card_width);
    }
    canvas.matrix(&outline, all);
    for warning in topology.warnings() {
        for piece in format!("Warning: {warning}").split_inclusive("; ") {
            canvas.text(MARGIN, canvas.y + 15, FAINT, "", &fit(piece, width));
            canvas.y += ROW;
        }
    }

    let (width, height) = (width + 2 * MARGIN, canvas.y + MARGIN);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" viewBox=\"0 0 {width} {height}\" \
         font-family=\"DejaVu Sans Mono, Menlo, Consolas, monospace\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#ffffff\"/>\n{}</svg>\n",
        canvas.body
    )
}

fn width_of(characters: usize) -> usize {
    (characters * CHARACTER_TENTHS).div_ceil(10)
}

/// `text`, cut short if it is wider than `width`.
fn fit(text: &str, width: usize) -> String {
    let room = width * 10 / CHARACTER_TENTHS;
    if text.chars().count() <= room {
        return text.to_owned();
    }
    text.chars()
        .take(room.saturating_sub(1))
        .chain(['…'])
        .collect()
}

fn card_width(tree: &Tree) -> usize {
    let rows = tree.rows.iter().map(|row| {
        let characters = row.text.chars().count().min(LONGEST_ROW_TEXT) + 2 + row.link.len();
        (row.depth + 1) * INDENT + width_of(characters)
    });
    rows.max().unwrap_or(0) + 3 * GAP
}

fn card_height(tree: &Tree) -> usize {
    (tree.rows.len() + 1) * ROW + GAP
}

/// A cell's background and text colour. Darker is nearer.
fn colours(class: PathClass) -> (&'static str, &'static str) {
    match class {
        PathClass::Nvl => ("#2f7d32", "#ffffff"),
        PathClass::Pix => ("#14508c", "#ffffff"),
        PathClass::Pxb => ("#3a7cc0", "#ffffff"),
        PathClass::Phb => ("#93bfe6", INK),
        PathClass::Node => ("#d3e5f5", INK),
        PathClass::Sys => ("#f1f3f5", FAINT),
        _ => ("#fbe3b8", INK),
    }
}

struct Canvas {
    body: String,
    /// The top of what is drawn next.
    y: usize,
    /// Between the margins.
    width: usize,
}

impl Canvas {
    fn rect(
        &mut self,
        (x, y): (usize, usize),
        (width, height): (usize, usize),
        fill: &str,
        stroke: &str,
    ) {
        self.body += &format!(
            "<rect x=\"{x}\" y=\"{y}\" width=\"{width}\" height=\"{height}\" rx=\"3\" fill=\"{fill}\" stroke=\"{stroke}\"/>\n"
        );
    }

    /// The only place where text enters the picture.
    fn text(&mut self, x: usize, baseline: usize, fill: &str, style: &str, text: &str) {
        let text = text
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;");
        let text = text.replace(|c: char| c.is_control(), "\u{fffd}");
        self.body +=
            &format!("<text x=\"{x}\" y=\"{baseline}\" fill=\"{fill}\"{style}>{text}</text>\n");
    }

    fn heading(&mut self, text: &str) {
        self.text(
            MARGIN,
            self.y + 16,
            INK,
            r#" font-size="16" font-weight="bold""#,
            text,
        );
        self.y += ROW + GAP;
    }

    fn section(&mut self, section: &Section, card_width: usize) {
        let abreast = ((self.width - GAP) / (card_width + GAP)).max(1);
        let line_height = |line: &[Tree]| line.iter().map(card_height).max().unwrap_or(0) + GAP;
        let height = ROW
            + GAP
            + section
                .trees
                .chunks(abreast)
                .map(line_height)
                .sum::<usize>();
        self.rect((MARGIN, self.y), (self.width, height), "#f5f7fa", LINE);
        let title = fit(&section.title, self.width - 2 * GAP);
        self.text(
            MARGIN + GAP,
            self.y + 20,
            INK,
            r#" font-weight="bold""#,
            &title,
        );
        self.y += ROW + GAP;
        for line in section.trees.chunks(abreast) {
            for (column, tree) in line.iter().enumerate() {
                self.card(tree, MARGIN + GAP + column * (card_width + GAP), card_width);
            }
            self.y += line_height(line);
        }
        self.y += GAP;
    }

    fn card(&mut self, tree: &Tree, left: usize, width: usize) {
        self.rect((left, self.y), (width, card_height(tree)), "#ffffff", LINE);
        self.text(
            left + GAP,
            self.y + 18,
            FAINT,
            "",
            &fit(&tree.title, width - 2 * GAP),
        );
        // The bottom of the latest row at each depth, from which its children hang.
        let mut parents = vec![self.y + ROW + 2];
        for (index, row) in tree.rows.iter().enumerate() {
            let (x, top) = (
                left + GAP + (row.depth + 1) * INDENT,
                self.y + (index + 1) * ROW + 4,
            );
            parents.truncate(row.depth + 1);
            let (stem, middle) = (x - GAP, top + ROW / 2 - 1);
            self.body += &format!(
                "<path d=\"M{stem} {}V{middle}H{x}\" fill=\"none\" stroke=\"{LINE}\"/>\n",
                parents[row.depth]
            );
            parents.push(top + ROW - 2);

            let fill = match row.kind {
                Some(DeviceKind::Gpu) => "#cdeccd",
                Some(DeviceKind::FabricNic) => "#ffe0c2",
                Some(_) => "#fff4e8",
                None => "#e4e7eb",
            };
            let right = left + width - GAP;
            self.rect((x, top), (right - x, ROW - 2), fill, "none");
            self.text(
                x + 5,
                top + 14,
                INK,
                "",
                &fit(&row.text, width_of(LONGEST_ROW_TEXT)),
            );
            self.text(
                right - 5,
                top + 14,
                FAINT,
                r#" text-anchor="end""#,
                &row.link,
            );
        }
    }

    fn matrix(&mut self, outline: &Outline, all: bool) {
        const SMALL: &str = r#" font-size="10" text-anchor="middle""#;
        let devices = outline.matrix_devices(all);
        if devices.len() < 2 {
            return;
        }
        self.y += GAP;
        self.heading("Paths");
        let column_left = |column: usize| MARGIN + LABEL_WIDTH + column * CELL_WIDTH;
        for (column, device) in devices.iter().enumerate() {
            self.text(
                column_left(column) + CELL_WIDTH / 2,
                self.y + 12,
                INK,
                SMALL,
                outline.label(device.bus_id),
            );
        }
        for a in devices {
            self.y += CELL_HEIGHT;
            self.text(MARGIN, self.y + 13, INK, "", outline.label(a.bus_id));
            let share = outline.shares.get(&a.bus_id);
            for (column, b) in devices
                .iter()
                .enumerate()
                .filter(|(_, b)| b.bus_id != a.bus_id)
            {
                let class = outline.class(a.bus_id, b.bus_id);
                let (fill, ink) = colours(class);
                let x = column_left(column);
                self.rect(
                    (x + 1, self.y + 1),
                    (CELL_WIDTH - 2, CELL_HEIGHT - 2),
                    fill,
                    "none",
                );
                self.text(x + CELL_WIDTH / 2, self.y + 13, ink, SMALL, cell(class));
                if share.is_some_and(|nics| nics.contains(&b.bus_id)) {
                    self.chosen_mark(x, self.y);
                }
            }
        }
        self.y += CELL_HEIGHT + GAP;
        self.legend(outline.shares.values().any(|nics| !nics.is_empty()));
    }

    fn chosen_mark(&mut self, x: usize, y: usize) {
        self.body += "<g stroke-width=\"2\">";
        self.rect(
            (x + 1, y + 1),
            (CELL_WIDTH - 2, CELL_HEIGHT - 2),
            "none",
            "#f07c00",
        );
        self.body += "</g>\n";
    }

    fn legend(&mut self, has_chosen: bool) {
        const ENTRY_WIDTH: usize = LEAST_WIDTH / 4;
        let top = self.y;
        let corner = |index: usize| (MARGIN + index % 4 * ENTRY_WIDTH, top + index / 4 * ROW);
        for (index, (class, meaning)) in LEGEND.into_iter().enumerate() {
            let ((x, y), (fill, ink)) = (corner(index), colours(class));
            self.rect((x, y), (CELL_WIDTH, CELL_HEIGHT), fill, "none");
            self.text(
                x + CELL_WIDTH / 2,
                y + 13,
                ink,
                r#" font-size="10" text-anchor="middle""#,
                cell(class),
            );
            self.text(x + CELL_WIDTH + 6, y + 13, INK, "", meaning);
        }
        if has_chosen {
            let (x, y) = corner(LEGEND.len());
            self.chosen_mark(x, y);
            self.text(
                x + CELL_WIDTH + 6,
                y + 13,
                INK,
                "",
                "a NIC that the GPU uses",
            );
        }
        self.y += 2 * ROW + GAP;
    }
}
