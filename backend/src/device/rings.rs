//! Takes requests from the two virtqueues, and puts replies and notices on them.

use std::io::{Read, Write};
use std::sync::atomic::Ordering::Acquire;

use vhost_user_backend::{VringMutex, VringT};
use virtio_queue::{DescriptorChain, QueueT};
use vm_memory::GuestMemoryMmap;
use weft_abi::control::{Header, MAX_REPLY, MAX_REQUEST, Operation, Status};
use weft_abi::{DEVICE_VERSION, Plain};

/// Buffers that the driver has offered.
pub struct Chain<'m> {
    descriptors: DescriptorChain<&'m GuestMemoryMmap>,
    memory: &'m GuestMemoryMmap,
}

pub fn is_live(ring: &VringMutex) -> bool {
    let state = ring.get_ref();
    state.is_enabled() && state.get_queue().ready()
}

/// Goes on from the first request that has no reply. Cloud Hypervisor would skip those that were
/// posted while no backend ran.
pub fn resume(ring: &VringMutex, memory: &GuestMemoryMmap) {
    let mut state = ring.get_mut();
    let queue = state.get_queue_mut();
    if let Ok(used) = queue.used_idx(memory, Acquire) {
        queue.set_next_avail(used.0);
        queue.set_next_used(used.0);
    }
}

/// True if the driver seems never to have offered anything.
pub fn is_blank(ring: &VringMutex, memory: &GuestMemoryMmap) -> bool {
    ring.get_ref()
        .get_queue()
        .avail_idx(memory, Acquire)
        .is_ok_and(|index| index.0 == 0)
}

impl<'m> Chain<'m> {
    /// The error is a ring whose index has run ahead of its size.
    pub fn take(
        ring: &VringMutex,
        memory: &'m GuestMemoryMmap,
    ) -> Result<Option<Self>, virtio_queue::Error> {
        let mut state = ring.get_mut();
        let descriptors = virtio_queue::QueueOwnedT::iter(state.get_queue_mut(), memory)?.next();
        Ok(descriptors.map(|descriptors| Self {
            descriptors,
            memory,
        }))
    }

    /// A private copy of the request.
    pub fn request(&self) -> Result<(Operation, Vec<u8>), (Status, String)> {
        let malformed = |message: String| (Status::Malformed, message);
        let mut reader = self
            .descriptors
            .clone()
            .reader(self.memory)
            .map_err(|_| malformed("the request lies outside guest memory".into()))?;
        let size = reader.available_bytes();
        let mut bytes = vec![0; if size <= MAX_REQUEST { size } else { 0 }];
        let header = reader
            .read_exact(&mut bytes)
            .ok()
            .and_then(|()| Header::read(&bytes, 0));
        let header = header.ok_or_else(|| {
            malformed(format!(
                "the request has {size} bytes: it must have {} to {MAX_REQUEST}",
                size_of::<Header>()
            ))
        })?;
        let body = bytes.split_off(size_of::<Header>());
        if header.length as usize != body.len() {
            return Err(malformed(format!(
                "the header announces {} bytes, and {} follow",
                header.length,
                body.len()
            )));
        }
        match Operation::from_number(header.code) {
            Some(operation)
                if operation == Operation::Hello || header.version == DEVICE_VERSION =>
            {
                Ok((operation, body))
            }
            _ => Err((
                Status::Unsupported,
                format!(
                    "there is no operation {} in version {}: this device speaks version \
                     {DEVICE_VERSION}",
                    header.code, header.version
                ),
            )),
        }
    }

    /// Writes as much of the message as fits, and hands the buffers back.
    pub fn finish(
        self,
        ring: &VringMutex,
        code: u16,
        body: &[u8],
    ) -> Result<(), virtio_queue::Error> {
        let body = &body[..body.len().min(MAX_REPLY - size_of::<Header>())];
        let header = Header {
            version: DEVICE_VERSION,
            code,
            length: body.len() as u32,
        };
        let head = self.descriptors.head_index();
        let writer = self.descriptors.writer(self.memory);
        let written = writer
            .ok()
            .and_then(|mut writer| writer.write(&[header.as_bytes(), body].concat()).ok());
        ring.get_mut()
            .get_queue_mut()
            .add_used(self.memory, head, written.unwrap_or(0) as u32)
    }
}
