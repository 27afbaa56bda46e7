//! Writes `dev/include/ucp/api/ucp.h`: the constants and structures that this library is built from,
//! filled into `ucp.h.in`, which has the macros, handles and prototypes.

use super::layout::{Constants, Field, Structure};
use super::{CONSTANTS, STRUCTURES};
use std::path::Path;

fn comment(about: &str) -> String {
    format!("/*{} */\n", about.replace('`', ""))
}

/// A name that ends in `_t` is a typedef, of the enum whose tag is the rest.
fn enumeration(c_type: &str, values: impl Iterator<Item = (&'static str, String)>) -> String {
    let lines = values.map(|(name, value)| format!("    {name} = {value}"));
    let body = Vec::from_iter(lines).join(",\n");
    match c_type {
        "ucs_status_t" => format!("typedef enum {{\n{body}\n}} UCS_S_PACKED {c_type};\n"),
        "ucp_req_attr_field" => format!("typedef enum {{\n{body}\n}} {c_type};\n"),
        "ucp_wakeup_event_t" => {
            format!("typedef enum ucp_wakeup_event_types {{\n{body}\n}} {c_type};\n")
        }
        _ => match c_type.strip_suffix("_t") {
            Some(tag) => format!("typedef enum {tag} {{\n{body}\n}} {c_type};\n"),
            None => format!("enum {c_type} {{\n{body}\n}};\n"),
        },
    }
}

fn constants(group: &Constants) -> String {
    let values = group.values.iter().map(|it| (it.0, it.2.to_owned()));
    let text = match group.c_type {
        "define" => values
            .map(|(name, value)| format!("#define {name} {value}\n"))
            .collect(),
        c_type => enumeration(c_type, values),
    };
    comment(group.about) + &text
}

fn declaration(field: &Field) -> String {
    let kind = match field.kinds[0] {
        stated if field.kinds.len() > 1 => stated,
        "u64" => "uint64_t",
        "u32" => "uint32_t",
        "usize" => "size_t",
        "c_int" => "int",
        "f64" => "double",
        "Code" => "ucs_status_t",
        "Text" => "const char *",
        "Data" | "Opaque" | "*mut u8" => "void *",
        "Name" => "char @[UCP_ENTITY_NAME_MAX]",
        "EndpointHandle" => "ucp_ep_h",
        "sockaddr_storage" => "struct sockaddr_storage",
        other => match STRUCTURES.iter().find(|it| it.name == other) {
            Some(structure) => structure.c_type,
            None => panic!("state the C type of {} with `as`", field.name),
        },
    };
    match kind {
        _ if kind.contains('@') => kind.replace('@', field.name),
        _ if kind.ends_with('*') => format!("{kind}{}", field.name),
        _ => format!("{kind} {}", field.name),
    }
}

fn tag(structure: &Structure) -> &str {
    structure.c_type.trim_end_matches("_t")
}

fn definition(structure: &Structure) -> String {
    let mut text = comment(structure.about) + &format!("struct {} {{\n", tag(structure));
    for field in structure.fields {
        let bit = field.bit.iter().map(|bit| format!(" /* {} */", bit.0));
        text += &format!("    {};{}\n", declaration(field), String::from_iter(bit));
    }
    text += "};\n";
    for c_type in structure.bits {
        let mut bits = Vec::from_iter(structure.fields.iter().flat_map(|field| field.bit));
        bits.sort_by_key(|bit| bit.1);
        bits.dedup();
        text += &enumeration(
            c_type,
            bits.iter().map(|it| (it.0, format!("1 << {}", it.1))),
        );
    }
    text
}

#[test]
fn the_header_is_current() {
    let typedef = |it| format!("typedef struct {} {};\n", tag(it), it.c_type);
    let text = include_str!("ucp.h.in")
        .replace(
            "@CONSTANTS@\n",
            &Vec::from_iter(CONSTANTS.iter().map(constants)).join("\n"),
        )
        .replace(
            "@TYPEDEFS@\n",
            &String::from_iter(STRUCTURES.iter().map(typedef)),
        )
        .replace(
            "@STRUCTURES@\n",
            &Vec::from_iter(STRUCTURES.iter().map(definition)).join("\n"),
        );
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("dev/include/ucp/api/ucp.h");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(file, text).unwrap();
    }
    assert!(
        std::fs::read_to_string(file).unwrap() == text,
        "ucp.h is stale; run `UPDATE_DOCS=1 cargo test -p polyrail-ucp --lib header`"
    );
}
