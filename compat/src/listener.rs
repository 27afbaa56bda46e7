//! Servers that listen on a socket address.

use crate::abi::*;
use crate::barrier::{barrier, status};
use crate::pointer::{Handle, Masked, Out};
use crate::status::{Failure, Result, invalid};
use crate::worker::{Listener, ListenerHandler, Worker};
use libc::sockaddr_storage;
use polyrail::ConnectionRequest;
use rustix::net::SocketAddrAny;
use std::net::SocketAddr;

pub fn read_socket_address(address: SocketAddress) -> Result<SocketAddr> {
    let refuse = || invalid("the socket address is not a whole IPv4 or IPv6 one");
    let length = (address.addrlen as usize).min(size_of::<sockaddr_storage>());
    // SAFETY: the program gave that many bytes.
    let bytes = unsafe { address.addr.slice::<u8>(length)? };
    let family = bytes.first_chunk().copied().map(u16::from_ne_bytes);
    let needed = match family.map(i32::from) {
        Some(libc::AF_INET) => size_of::<libc::sockaddr_in>(),
        Some(libc::AF_INET6) => size_of::<libc::sockaddr_in6>(),
        _ => return Err(refuse()),
    };
    let bytes = bytes.get(..needed).ok_or_else(refuse)?;
    // SAFETY: these are the bytes of a whole address.
    let any = unsafe { SocketAddrAny::read(bytes.as_ptr().cast(), needed as u32) };
    any.try_into().map_err(|_| refuse())
}

pub fn socket_storage(address: SocketAddr) -> sockaddr_storage {
    let any = SocketAddrAny::from(address);
    // SAFETY: zeros are a valid storage, which has room for any address.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        let target = (&raw mut storage).cast::<u8>();
        target.copy_from_nonoverlapping(any.as_ptr().cast(), any.addr_len() as usize);
        storage
    }
}

impl Worker {
    pub fn on_connection_request(&self, request: ConnectionRequest) {
        let listener = self.listeners.borrow().get(&request.listener()).copied();
        match listener.and_then(|listener| Some(listener.optional()?.handler)) {
            Some(ListenerHandler::Connection(ConnectionHandler { cb: Some(cb), arg })) => {
                cb(Handle::new(request), arg);
            }
            Some(ListenerHandler::Accept(AcceptHandler { cb: Some(cb), arg })) => {
                let accepted = self.engine().accept(request);
                if let Ok(id) = accepted.map_err(Failure::from) {
                    cb(self.endpoint(id).opaque(), arg);
                }
            }
            _ => request.reject(),
        }
    }
}

/// Handlers run inside `ucp_worker_progress`.
#[unsafe(no_mangle)]
extern "C" fn ucp_listener_create(
    handle: Handle<Worker>,
    params: Masked<ListenerParams>,
    out: Out<Handle<Listener>>,
) -> Code {
    status(|| {
        let address = (params.sockaddr()).required("UCP_LISTENER_PARAM_FIELD_SOCK_ADDR")?;
        let handler = match (params.accept_handler().get(), params.conn_handler().get()) {
            (Some(handler), None) => ListenerHandler::Accept(handler),
            (None, Some(handler)) => ListenerHandler::Connection(handler),
            _ => return Err(invalid("a listener needs exactly one of its two handlers")),
        };
        let worker = handle.get()?;
        let _lock = worker.lock();
        out.put(|| {
            let (id, bound) = worker.engine().listen(read_socket_address(address)?)?;
            let listener = Handle::new(Listener {
                worker: handle,
                id,
                bound,
                handler,
            });
            worker.listeners.borrow_mut().insert(id, listener);
            Ok(listener)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_destroy(listener: Handle<Listener>) {
    barrier(|| {
        let (worker, id) = (listener.get()?.worker, listener.get()?.id);
        let worker = worker.get()?;
        let _lock = worker.lock();
        worker.listeners.borrow_mut().remove(&id);
        worker.engine().stop_listening(id);
        // SAFETY: the program gives the handle up, and the worker has forgotten it.
        unsafe { listener.take() }.map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_query(listener: Handle<Listener>, attr: Masked<ListenerAttr>) -> Code {
    status(|| {
        attr.sockaddr().set(socket_storage(listener.get()?.bound));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_reject(
    _listener: Handle<Listener>,
    request: Handle<ConnectionRequest>,
) -> Code {
    // SAFETY: the program gives the request up.
    status(|| unsafe { request.take() }.map(|request| request.reject()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_conn_request_query(
    request: Handle<ConnectionRequest>,
    attr: Masked<ConnectionAttr>,
) -> Code {
    status(|| {
        let request = request.get()?;
        (attr.client_address()).set(socket_storage(request.client_address()));
        attr.client_id().set(request.client_id());
        Ok(())
    })
}
