//! XML with a limit on nesting, and errors that name the line.

use std::fmt::Display;

use super::{Fault, MAX_DEPTH};
use crate::BusId;

/// The line, counted from 1, that holds byte `offset`.
pub(super) fn line_at(text: &str, offset: usize) -> usize {
    1 + text.as_bytes()[..offset]
        .iter()
        .filter(|&&byte| byte == b'\n')
        .count()
}

pub(super) struct Document<'a> {
    parsed: roxmltree::Document<'a>,
    /// Blank lines before the declaration, which XML forbids and pasting produces.
    skipped_lines: usize,
}

impl<'a> Document<'a> {
    pub(super) fn parse(text: &'a str) -> Result<Self, Fault> {
        check_depth(text)?;
        let body = text.trim_start();
        let skipped_lines = line_at(text, text.len() - body.len()) - 1;
        // hwloc names a DTD, which is never opened.
        let options = roxmltree::ParsingOptions {
            allow_dtd: true,
            ..Default::default()
        };
        match roxmltree::Document::parse_with_options(body, options) {
            Ok(parsed) => Ok(Self {
                parsed,
                skipped_lines,
            }),
            Err(
                roxmltree::Error::UnexpectedEndOfStream
                | roxmltree::Error::UnclosedRootNode
                | roxmltree::Error::NoRootNode,
            ) => Err(Fault::at(
                line_at(text, text.trim_end().len()),
                "the file ends before its XML does; it may have been cut short",
            )),
            Err(error) => {
                let problem = error
                    .to_string()
                    .replace(&format!(" at {}", error.pos()), "");
                Err(Fault::at(
                    skipped_lines + error.pos().row as usize,
                    format!("malformed XML: {problem}"),
                ))
            }
        }
    }

    pub(super) fn root(&self) -> Element<'_> {
        Element {
            node: self.parsed.root_element(),
            skipped_lines: self.skipped_lines,
        }
    }
}

/// Refuses deep nesting before the parser, which recurses, sees it. Other faults are left to the parser.
fn check_depth(text: &str) -> Result<(), Fault> {
    let (mut depth, mut offset) = (0usize, 0);
    while let Some(found) = text[offset..].find('<') {
        let start = offset + found;
        let tag = &text[start..];
        let opaque = [("<!--", "-->"), ("<![CDATA[", "]]>"), ("<?", "?>")];
        let length = match opaque.iter().find(|(open, _)| tag.starts_with(open)) {
            Some((open, close)) => tag[open.len()..]
                .find(close)
                .map(|end| open.len() + end + close.len()),
            None => tag_length(tag),
        };
        let Some(length) = length else { break };
        match &tag.as_bytes()[..length] {
            // Entities could hide any amount of nesting or text.
            [b'<', b'!', .., b'['] => {
                return Err(Fault::at(
                    line_at(text, start),
                    "a DOCTYPE with declarations of its own is not read; remove them",
                ));
            }
            [b'<', b'!' | b'?', ..] => {}
            [b'<', b'/', ..] => depth = depth.saturating_sub(1),
            _ if depth == MAX_DEPTH => return Err(Fault::too_deep(text, start)),
            [.., b'/', b'>'] => {}
            _ => depth += 1,
        }
        offset = start + length;
    }
    Ok(())
}

/// The length of the tag that starts `text`, up to its `>` or the `[` of a DOCTYPE.
fn tag_length(text: &str) -> Option<usize> {
    let mut quote = None;
    let end = text.bytes().position(|byte| {
        match quote {
            Some(open) if open == byte => quote = None,
            None if matches!(byte, b'"' | b'\'') => quote = Some(byte),
            _ => {}
        }
        quote.is_none() && matches!(byte, b'>' | b'[')
    });
    end.map(|end| end + 1)
}

#[derive(Clone, Copy)]
pub(super) struct Element<'a> {
    node: roxmltree::Node<'a, 'a>,
    skipped_lines: usize,
}

impl<'a> Element<'a> {
    pub(super) fn tag(self) -> &'a str {
        self.node.tag_name().name()
    }

    pub(super) fn text(self) -> &'a str {
        self.node.text().unwrap_or("")
    }

    pub(super) fn children(self) -> impl Iterator<Item = Self> {
        self.node
            .children()
            .filter(|node| node.is_element())
            .map(move |node| Self { node, ..self })
    }

    pub(super) fn children_called(self, tag: &str) -> impl Iterator<Item = Self> {
        self.children().filter(move |child| child.tag() == tag)
    }

    /// An attribute, unless it is absent or blank.
    pub(super) fn get(self, name: &str) -> Option<&'a str> {
        self.node
            .attribute(name)
            .map(str::trim)
            .filter(|value| !value.is_empty())
    }

    /// An attribute that must be understood if it is there.
    pub(super) fn optional<T, E: Display>(
        self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Fault> {
        let fault = |error| {
            let offset = self
                .node
                .attribute_node(name)
                .map_or(self.node.range(), |found| found.range())
                .start;
            self.fault_at(offset, format!("bad {name} in <{}>: {error}", self.tag()))
        };
        self.get(name).map(parse).transpose().map_err(fault)
    }

    pub(super) fn required<T, E: Display>(
        self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<T, Fault> {
        self.optional(name, parse)?
            .ok_or_else(|| self.fault(format!("<{}> needs the attribute {name}", self.tag())))
    }

    pub(super) fn bus_id(self, name: &str) -> Result<BusId, Fault> {
        self.required(name, str::parse)
    }

    pub(super) fn fault(self, problem: impl ToString) -> Fault {
        self.fault_at(self.node.range().start, problem)
    }

    fn fault_at(self, offset: usize, problem: impl ToString) -> Fault {
        Fault::at(
            self.skipped_lines + line_at(self.node.document().input_text(), offset),
            problem,
        )
    }
}
