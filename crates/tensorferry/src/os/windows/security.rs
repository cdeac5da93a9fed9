//! Keeping other users out of named objects.

use std::ffi::c_void;
use std::io;
use std::os::windows::io::AsRawHandle;
use std::ptr::null_mut;
use std::sync::OnceLock;

use windows_sys::Wdk::Foundation::OBJECT_ATTRIBUTES;
use windows_sys::Win32::Foundation::LocalFree;
use windows_sys::Win32::Security::Authorization::{
    ConvertSidToStringSidW, ConvertStringSecurityDescriptorToSecurityDescriptorW, GetSecurityInfo, SDDL_REVISION_1,
    SE_KERNEL_OBJECT,
};
use windows_sys::Win32::Security::{
    GetTokenInformation, OWNER_SECURITY_INFORMATION, PSID, SECURITY_ATTRIBUTES, TOKEN_QUERY, TOKEN_USER, TokenUser,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, OpenProcessToken};

use super::{Handle, check, own, wide};

struct User {
    sid: String,
    /// The address of a security descriptor that makes this user the owner, and admits nobody else.
    descriptor: usize,
}

fn this_user() -> io::Result<&'static User> {
    static USER: OnceLock<User> = OnceLock::new();
    if let Some(user) = USER.get() {
        return Ok(user);
    }
    // Room for a `TOKEN_USER` and the longest SID.
    let (mut token, mut answer, mut len, mut descriptor) = (null_mut(), [0usize; 32], 0, null_mut());
    // SAFETY: the outputs are valid for writes, and the answer starts with a `TOKEN_USER`. The descriptor is never freed.
    let sid = unsafe {
        check(OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &mut token))?;
        let (token, room) = (own(token)?, size_of_val(&answer) as u32);
        check(GetTokenInformation(token.as_raw_handle(), TokenUser, answer.as_mut_ptr().cast(), room, &mut len))?;
        let sid = spell((*answer.as_ptr().cast::<TOKEN_USER>()).User.Sid)?;
        let rule = wide(&format!("O:{sid}D:P(A;;GA;;;{sid})"));
        let convert = ConvertStringSecurityDescriptorToSecurityDescriptorW;
        check(convert(rule.as_ptr(), SDDL_REVISION_1, &mut descriptor, null_mut()))?;
        sid
    };
    Ok(USER.get_or_init(|| User { sid, descriptor: descriptor as usize }))
}

/// # Safety
/// `sid` must be valid, or null.
unsafe fn spell(sid: PSID) -> io::Result<String> {
    let mut text = null_mut();
    // SAFETY: the system allocates a string that ends in a NUL, which is ours to free.
    unsafe {
        check(ConvertSidToStringSidW(sid, &mut text))?;
        let len = (0..).take_while(|index| *text.add(*index) != 0).count();
        let spelled = String::from_utf16_lossy(std::slice::from_raw_parts(text, len));
        LocalFree(text.cast());
        Ok(spelled)
    }
}

/// What tells this user from the others.
pub(crate) fn user() -> io::Result<String> {
    Ok(this_user()?.sid.clone())
}

/// The attributes of an object that only this user can open.
pub(super) fn this_user_only() -> io::Result<SECURITY_ATTRIBUTES> {
    Ok(SECURITY_ATTRIBUTES {
        nLength: size_of::<SECURITY_ATTRIBUTES>() as u32,
        lpSecurityDescriptor: this_user()?.descriptor as *mut c_void,
        bInheritHandle: 0,
    })
}

/// Fails with `PermissionDenied` unless this user owns `object`. No unprivileged user can give one to another.
pub(super) fn check_owner(object: &Handle) -> io::Result<()> {
    let (mut sid, mut descriptor, what) = (null_mut(), null_mut(), OWNER_SECURITY_INFORMATION);
    // SAFETY: the outputs are valid for writes. The SID lies in the descriptor, which is ours to free.
    let owner = unsafe {
        let (raw, none) = (object.as_raw_handle(), null_mut());
        match GetSecurityInfo(raw, SE_KERNEL_OBJECT, what, &mut sid, null_mut(), none, none, &mut descriptor) {
            0 => (spell(sid), LocalFree(descriptor)).0?,
            code => return Err(io::Error::from_raw_os_error(code as i32)),
        }
    };
    let me = &this_user()?.sid;
    if owner == *me { Ok(()) } else { Err(crate::os::stranger(owner, me)) }
}

/// What `win32HandleMetaData` points to, for GPU memory that is to be exported.
pub(crate) fn cuda_handle_attributes() -> io::Result<*mut c_void> {
    static ATTRIBUTES: OnceLock<usize> = OnceLock::new();
    let attributes = OBJECT_ATTRIBUTES {
        Length: size_of::<OBJECT_ATTRIBUTES>() as u32,
        SecurityDescriptor: this_user()?.descriptor as *const _,
        ..Default::default()
    };
    Ok(*ATTRIBUTES.get_or_init(|| Box::into_raw(Box::new(attributes)) as usize) as *mut c_void)
}
