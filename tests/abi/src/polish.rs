//! Rewrites cbindgen's output into what a C programmer would have typed.

/// What cbindgen puts before each name.
pub const PREFIX: &str = "Polyrail";

pub fn polish(raw: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for line in raw.lines() {
        let line = match line.trim_start().starts_with('*') {
            true => without_links(line),
            false => line.to_owned(),
        };
        lines.push(define(&renamed(&line)));
        match &mut lines[..] {
            // An opaque type, which its owner may define.
            [.., open, field, close] if field.contains("_opaque[0]") => {
                *open = format!("{}{}", open.trim_end_matches(" {"), &close[1..]);
                lines.truncate(lines.len() - 2);
            }
            [.., open, text, close] if open.trim() == "/**" && close.trim() == "*/" => {
                *open = format!("{open}{} */", &text.trim_start()[1..]);
                lines.truncate(lines.len() - 2);
            }
            // A struct's constant would be a compound literal, which C++ lacks.
            [.., last] if last.starts_with("#define") && last.contains("){") => {
                lines.truncate(lines.len() - 2);
            }
            _ => {}
        }
    }
    lines.join("\n").replace("\n\n\n", "\n\n")
}

/// Gives constants the usual form: `PolyrailTableId_LOG` becomes `POLYRAIL_TABLE_ID_LOG`.
fn renamed(line: &str) -> String {
    let is_name = |c: char| c.is_alphanumeric() || c == '_';
    let words = line.split_inclusive(|c| !is_name(c));
    String::from_iter(words.map(|word| {
        if !word.starts_with(PREFIX) || !word.contains('_') {
            return word.to_owned();
        }
        let mut upper = String::new();
        for (previous, letter) in " ".chars().chain(word.chars()).zip(word.chars()) {
            if previous.is_lowercase() && letter.is_uppercase() {
                upper.push('_');
            }
            upper.push(letter.to_ascii_uppercase());
        }
        upper
    }))
}

/// Puts a negative constant in brackets.
fn define(line: &str) -> String {
    match line.split_once(" -") {
        Some((name, value)) if name.starts_with("#define") => format!("{name} (-{value})"),
        _ => line.to_owned(),
    }
}

/// Turns a link of rustdoc's into the C name that it points at.
fn without_links(line: &str) -> String {
    let Some((before, rest)) = line.split_once("[`") else {
        return line.to_owned();
    };
    let (name, mut after) = rest.split_once("`]").unwrap_or((rest, ""));
    if after.starts_with('(') {
        after = after.split_once(')').map_or("", |(_, after)| after);
    }
    let is_constant = name.ends_with(char::is_uppercase);
    let name = name.replace("::", if is_constant { "_" } else { "." });
    format!("{before}{PREFIX}{name}{}", without_links(after))
}
