//! An MLP block from Rust: x += down(silu(gate(h)) * up(h)), where h is rms_norm(x).
//! See docs/guide/export.md.
use std::ffi::{c_char, c_int, c_uint, c_void, CStr};
use std::ptr::null_mut;

const WIDTH: usize = 256;
const TOKENS: usize = 5;

type Opaque = *mut c_void;
type Bf16 = u16; // the upper half of an f32

// From tw_mlp.h. bindgen can write these.
#[rustfmt::skip]
extern "C" {
    fn tw_mlp_message() -> *const c_char;
    fn tw_mlp_norm(tokens: i64, x: *const Bf16, weight: *const Bf16, out: *mut Bf16,
                   workspace: Opaque, bytes: usize, stream: Opaque) -> c_int;
    fn tw_mlp_gate_up(tokens: i64, x: *const Bf16, gate: *const Bf16, up: *const Bf16, out: *mut Bf16,
                      workspace: Opaque, bytes: usize, stream: Opaque) -> c_int;
    fn tw_mlp_down(tokens: i64, a: *const Bf16, b: *const Bf16, residual: *const Bf16, out: *mut Bf16,
                   workspace: Opaque, bytes: usize, stream: Opaque) -> c_int;
    fn tw_mlp_norm_workspace(tokens: i64, bytes: *mut usize) -> c_int;
    fn tw_mlp_gate_up_workspace(tokens: i64, bytes: *mut usize) -> c_int;
    fn tw_mlp_down_workspace(tokens: i64, bytes: *mut usize) -> c_int;
}

// From cuda.h. A real program would take these from a crate such as cudarc.
extern "C" {
    fn cuInit(flags: c_uint) -> c_int;
    fn cuDevicePrimaryCtxRetain(context: *mut Opaque, device: c_int) -> c_int;
    fn cuCtxSetCurrent(context: Opaque) -> c_int;
    fn cuMemAlloc_v2(address: *mut Opaque, bytes: usize) -> c_int;
    fn cuMemcpyHtoD_v2(to: Opaque, from: *const c_void, bytes: usize) -> c_int;
    fn cuMemcpyDtoH_v2(to: *mut c_void, from: Opaque, bytes: usize) -> c_int;
}

fn cuda(result: c_int) -> Result<(), String> {
    match result {
        0 => Ok(()),
        _ => Err(format!("the driver failed with error {result}")),
    }
}

fn check(status: c_int) -> Result<(), String> {
    match status {
        0 => Ok(()),
        _ => Err(unsafe { CStr::from_ptr(tw_mlp_message()) }.to_string_lossy().into_owned()),
    }
}

fn allocate(bytes: usize) -> Result<Opaque, String> {
    let mut address = null_mut();
    cuda(unsafe { cuMemAlloc_v2(&mut address, bytes.max(1)) })?;
    Ok(address)
}

fn filled(rows: usize, value: f32) -> Result<*mut Bf16, String> {
    let on_host = vec![(value.to_bits() >> 16) as Bf16; rows * WIDTH];
    let array = allocate(2 * on_host.len())?;
    cuda(unsafe { cuMemcpyHtoD_v2(array, on_host.as_ptr().cast(), 2 * on_host.len()) })?;
    Ok(array.cast())
}

fn main() -> Result<(), String> {
    let (tokens, stream) = (TOKENS as i64, null_mut());
    let (mut context, mut bytes) = (null_mut(), 0);
    unsafe {
        cuda(cuInit(0))?;
        cuda(cuDevicePrimaryCtxRetain(&mut context, 0))?;
        cuda(cuCtxSetCurrent(context))?;
        for query in [tw_mlp_norm_workspace, tw_mlp_gate_up_workspace, tw_mlp_down_workspace] {
            let mut needed = 0;
            check(query(tokens, &mut needed))?;
            bytes = needed.max(bytes);
        }
    }
    let workspace = allocate(bytes)?;
    let (x, normed, hidden) = (filled(TOKENS, 2.0)?, filled(TOKENS, 0.0)?, filled(TOKENS, 0.0)?);
    let (gain, gate) = (filled(1, 1.0)?, filled(WIDTH, 1.0 / 16.0)?);
    let (up, down) = (filled(WIDTH, 1.0 / 256.0)?, filled(WIDTH, 1.0 / 128.0)?);

    let mut last: Bf16 = 0;
    unsafe {
        check(tw_mlp_norm(tokens, x, gain, normed, workspace, bytes, stream))?;
        check(tw_mlp_gate_up(tokens, normed, gate, up, hidden, workspace, bytes, stream))?;
        check(tw_mlp_down(tokens, hidden, down, x, x, workspace, bytes, stream))?;
        cuda(cuMemcpyDtoH_v2((&mut last as *mut Bf16).cast(), x.add(TOKENS * WIDTH - 1).cast(), 2))?;
    }
    println!("x is now {}", f32::from_bits(u32::from(last) << 16)); // 2 + 2 * silu(16) * 1

    if let Err(message) = check(unsafe { tw_mlp_norm(1000, x, gain, normed, workspace, bytes, stream) }) {
        println!("{message}");
    }
    Ok(())
}
