//! Reading one settings file into assignments that know their line.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use toml::Spanned;

use crate::assignment::{Assignment, Origin, Written};
use crate::error::ConfigError;

const MOST_BYTES: usize = 64 << 10;

pub(crate) fn read(path: &Path) -> Result<Vec<Assignment>, ConfigError> {
    let unreadable = |cause| ConfigError::Unreadable {
        path: path.to_owned(),
        cause,
    };
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(unreadable)?;
    if bytes.len() > MOST_BYTES {
        return Err(unreadable(io::Error::other("it is larger than 64 KiB")));
    }

    let line_ends: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at] == b'\n').collect();
    let origin = |offset: usize| Origin::File {
        path: path.display().to_string(),
        line: line_ends.partition_point(|&end| end < offset) + 1,
    };
    let root = parse(bytes).map_err(|(offset, cause)| ConfigError::Malformed {
        origin: origin(offset),
        cause,
    })?;
    let mut assignments = Vec::new();
    flatten(root, "", 0, &origin, &mut assignments);

    let mut seen = HashMap::new();
    for assignment in &assignments {
        if let Some(first) = seen.insert(assignment.name(), &assignment.origin) {
            return Err(ConfigError::Malformed {
                origin: assignment.origin.clone(),
                cause: format!("{} is already set at {first}; keep one", assignment.key),
            });
        }
    }
    Ok(assignments)
}

/// The error is a byte offset and a cause.
fn parse(bytes: Vec<u8>) -> Result<Node, (usize, String)> {
    let mut text = String::from_utf8(bytes).map_err(|error| {
        let cause = "this is not UTF-8 text; save the file as UTF-8";
        (error.utf8_error().valid_up_to(), cause.to_owned())
    })?;
    loop {
        let error = match toml::from_str(&text) {
            Ok(root) => return Ok(root),
            Err(error) => error,
        };
        let offset = error.span().map_or(0, |span| span.start);
        if !lower_boolean(&mut text, offset) {
            return Err((offset, explain(error.message(), text.get(offset..))));
        }
    }
}

/// Values take any letter case, but TOML refuses `True`. Says whether that was the fault.
fn lower_boolean(text: &mut str, offset: usize) -> bool {
    ["true", "false"].into_iter().any(|word| {
        let found = text.get_mut(offset..offset + word.len());
        found
            .filter(|found| **found != *word && found.eq_ignore_ascii_case(word))
            .map(str::make_ascii_lowercase)
            .is_some()
    })
}

/// `rest` is the text from the fault on.
fn explain(message: &str, rest: Option<&str>) -> String {
    let cause = message.replace('\n', ": ");
    let hint = if cause.contains("`modules`") || cause.contains("`\"modules\"`") {
        "to set both lists, write `allow` and `required` under [modules]"
    } else if cause.contains("duplicate") {
        "keep one"
    } else {
        "a line reads key = \"value\", with straight quotes around all but numbers"
    };
    let rest = rest.unwrap_or_default();
    match rest.chars().next() {
        Some('\r') if !rest.starts_with("\r\n") => {
            "a line ends in CR alone; save the file with LF or CRLF line ends".to_owned()
        }
        None | Some('\r' | '\n') => format!("not valid TOML at the line's end ({cause}); {hint}"),
        // `Debug` spells out characters that cannot be seen, such as a no-break space.
        Some(found) => format!("not valid TOML at {found:?} ({cause}); {hint}"),
    }
}

fn flatten(
    node: Node,
    key: &str,
    offset: usize,
    origin: &impl Fn(usize) -> Origin,
    into: &mut Vec<Assignment>,
) {
    match node {
        Node::Value(value) => into.push(Assignment {
            key: key.to_owned(),
            value,
            origin: origin(offset),
            ucx: None,
        }),
        Node::Table(entries) => {
            for (name, node) in entries {
                let dot = if key.is_empty() { "" } else { "." };
                let key = format!("{key}{dot}{}", name.get_ref());
                flatten(node, &key, name.span().start, origin, into);
            }
        }
    }
}

/// Like `toml::Value`, but keys keep their place in the file and scalars become text.
enum Node {
    Value(Written),
    Table(Vec<(Spanned<String>, Node)>),
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a number, a boolean, an array or a table")
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<Node, E> {
        Ok(Node::Value(Written::One(value.to_owned())))
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Node, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Node, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Node, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Node, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = array.next_element()? {
            let Node::Value(Written::One(text)) = item else {
                return Err(de::Error::custom("a list holds only plain values"));
            };
            items.push(text);
        }
        Ok(Node::Value(Written::Array(items)))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<Node, A::Error> {
        let mut entries = Vec::new();
        while let Some(entry) = table.next_entry()? {
            entries.push(entry);
        }
        Ok(Node::Table(entries))
    }
}
