//! The part of librdmacm that the plugin uses. A test checks it against `<rdma/rdma_cma.h>`.

use ibverbs_sys::{ibv_context, ibv_qp_attr};
use libc::{sockaddr, sockaddr_storage};
use std::ffi::{c_char, c_int, c_void};

pub const PORT_SPACE_TCP: c_int = 0x0106;

pub const ADDR_RESOLVED: c_int = 0;
pub const ROUTE_RESOLVED: c_int = 2;
pub const CONNECT_REQUEST: c_int = 4;
pub const CONNECT_RESPONSE: c_int = 5;
pub const REJECTED: c_int = 8;
pub const ESTABLISHED: c_int = 9;
pub const DISCONNECTED: c_int = 10;
pub const ADDR_CHANGE: c_int = 14;
pub const TIMEWAIT_EXIT: c_int = 15;

#[repr(C)]
pub struct EventChannel {
    pub fd: c_int,
}

/// The start of `rdma_cm_id`, which only the library allocates.
#[repr(C)]
pub struct Id {
    pub verbs: *mut ibv_context,
    _channel: *mut EventChannel,
    pub context: *mut c_void,
    _pair: *mut c_void,
    pub source: sockaddr_storage,
    pub destination: sockaddr_storage,
}

/// The start of `rdma_cm_event`, which only the library allocates.
#[repr(C)]
pub struct Event {
    pub id: *mut Id,
    pub listener: *mut Id,
    pub kind: c_int,
    pub status: c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct Parameters {
    pub private_data: usize,
    pub private_data_len: u8,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub srq: u8,
    pub qp_num: u32,
}

#[link(name = "rdmacm")]
unsafe extern "C" {
    pub fn rdma_create_event_channel() -> *mut EventChannel;
    pub fn rdma_destroy_event_channel(channel: *mut EventChannel);
    pub fn rdma_get_cm_event(channel: *mut EventChannel, event: *mut *mut Event) -> c_int;
    pub fn rdma_ack_cm_event(event: *mut Event) -> c_int;
    pub fn rdma_event_str(kind: c_int) -> *const c_char;
    pub fn rdma_create_id(
        channel: *mut EventChannel,
        id: *mut *mut Id,
        context: *mut c_void,
        space: c_int,
    ) -> c_int;
    pub fn rdma_destroy_id(id: *mut Id) -> c_int;
    pub fn rdma_bind_addr(id: *mut Id, address: *const sockaddr) -> c_int;
    pub fn rdma_listen(id: *mut Id, backlog: c_int) -> c_int;
    pub fn rdma_resolve_addr(
        id: *mut Id,
        from: *const sockaddr,
        to: *const sockaddr,
        milliseconds: c_int,
    ) -> c_int;
    pub fn rdma_resolve_route(id: *mut Id, milliseconds: c_int) -> c_int;
    pub fn rdma_init_qp_attr(id: *mut Id, attributes: *mut ibv_qp_attr, mask: *mut c_int) -> c_int;
    pub fn rdma_connect(id: *mut Id, parameters: *mut Parameters) -> c_int;
    pub fn rdma_accept(id: *mut Id, parameters: *mut Parameters) -> c_int;
    pub fn rdma_establish(id: *mut Id) -> c_int;
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    #[test]
    fn the_declarations_match_the_installed_header() {
        let mut facts = vec![
            ("RDMA_PS_TCP".into(), PORT_SPACE_TCP as usize),
            (
                "sizeof(struct rdma_conn_param)".into(),
                size_of::<Parameters>(),
            ),
        ];
        macro_rules! events {
            ($($name:ident),*) => {
                $(facts.push((format!("RDMA_CM_EVENT_{}", stringify!($name)), $name as usize));)*
            };
        }
        macro_rules! fields {
            ($ours:ty, $theirs:literal: $($field:ident $name:literal),*) => {
                $(facts.push((format!("offsetof(struct {}, {})", $theirs, $name), offset_of!($ours, $field)));)*
            };
        }
        events!(
            ADDR_RESOLVED,
            ROUTE_RESOLVED,
            CONNECT_REQUEST,
            CONNECT_RESPONSE,
            REJECTED
        );
        events!(ESTABLISHED, DISCONNECTED, ADDR_CHANGE, TIMEWAIT_EXIT);
        fields!(EventChannel, "rdma_event_channel": fd "fd");
        fields!(Id, "rdma_cm_id": verbs "verbs", context "context");
        fields!(Id, "rdma_cm_id": source "route.addr.src_storage", destination "route.addr.dst_storage");
        fields!(Event, "rdma_cm_event": id "id", listener "listen_id", kind "event", status "status");
        fields!(Parameters, "rdma_conn_param": retry_count "retry_count", srq "srq", qp_num "qp_num");
        fields!(Parameters, "rdma_conn_param": rnr_retry_count "rnr_retry_count");

        let mut source = "#include <stddef.h>\n#include <rdma/rdma_cma.h>\n".to_owned();
        for (expression, value) in facts {
            source += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
        }
        let mut compiler = Command::new("cc");
        let compiler = compiler
            .args(["-fsyntax-only", "-xc", "-"])
            .stdin(Stdio::piped());
        let mut compiler = compiler.spawn().unwrap();
        compiler
            .stdin
            .take()
            .unwrap()
            .write_all(source.as_bytes())
            .unwrap();
        assert!(compiler.wait().unwrap().success());
    }
}
