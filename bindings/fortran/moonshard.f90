! Moonshard for Fortran 2018 programs; docs/fortran.md is its manual. Errors are as those of `allocate`: with `stat`
! they are returned, and `errmsg` is set only then. Without it they stop the program.
module moonshard
    use, intrinsic :: iso_fortran_env, only: error_unit, output_unit
    use moonshard_c
    implicit none
    private

    public :: ms_interp, ms_open, ms_close, ms_run_string, ms_run_script, ms_join
    public :: ms_array, ms_on_gpu
    public :: ms_tensor, ms_lend, ms_take_back, ms_copy_in, ms_copy_out, ms_shape, ms_retain, ms_release
    public :: ms_any, ms_call, ms_callback, ms_register, ms_return

    integer, parameter, public :: MS_OK = 0, MS_EINVAL = 1, MS_ESHAPE = 2, MS_EDTYPE = 3, MS_ELAYOUT = 4, &
        MS_EDATA = 5, MS_ENOMEM = 6, MS_EIO = 7, MS_EDEVICE = 8, MS_EMISMATCH = 9, MS_ECOMM = 10, &
        MS_EINTERRUPT = 11, MS_ELUA = 12
    integer, parameter, public :: MS_IS_NIL = 0, MS_IS_BOOLEAN = 1, MS_IS_INTEGER = 2, MS_IS_NUMBER = 3, &
        MS_IS_TEXT = 4, MS_IS_TENSOR = 5

    type :: ms_interp
        type(c_ptr) :: handle = c_null_ptr ! for the C API
    end type

    type :: ms_tensor
        type(c_ptr) :: handle = c_null_ptr
    end type

    integer(c_int64_t), parameter :: ARRAY_TAG = transfer("ms_array", 0_c_int64_t)
    integer(c_int), parameter :: USABLE = 0, UNSET = 1, ABSENT = 2, TOO_DEEP = 3, PACKED = 4
    character(*), parameter :: PROBLEMS(4) = [character(48) :: "it was not made by ms_array()", &
        "it is not allocated or associated", "it has more than 8 dimensions", &
        "its stride is not a whole number of elements"]

    ! Describes the host's memory, and owns none. The axes are reversed: a(nx, ny, c, b) is [b, c, ny, nx].
    type, bind(c) :: ms_array
        private
        integer(c_int64_t) :: tag = ARRAY_TAG
        type(c_array) :: c
        integer(c_int64_t) :: strides(MOST_DIMS) = 0
        integer(c_int) :: problem = UNSET ! reported by the call that uses it
    end type

    ! The dummy is a pointer so that the compiler refuses what it would pass as a temporary copy: an expression, a
    ! vector subscript, or an array that is not a target. Without BIND(C), gfortran 12 to 16 give wrong addresses for
    ! a component such as cells%heat.
    interface ms_array
        module procedure array_real32, array_real64, array_int32, array_int64, array_bool
    end interface

    ! A Lua value. Its tensor is borrowed until the next ms_call returns.
    type :: ms_any
        integer :: kind = MS_IS_NIL
        logical :: boolean = .false.
        integer(c_int64_t) :: integer = 0
        real(c_double) :: number = 0 ! set for an integer too
        character(:), allocatable :: text
        type(ms_tensor) :: tensor
    end type

    ! Types with BIND(C) and the same name and components are one type. So this is mpi_f08's, and the module builds
    ! without MPI's modules, which exist only for some compilers.
    type, bind(c) :: MPI_Comm
        integer(c_int) :: MPI_VAL
    end type

    interface ms_open
        module procedure open_on_handle, open_on_comm
    end interface

    abstract interface
        ! To fail, set `stat`, which starts as MS_OK, and `errmsg`.
        subroutine ms_callback(interp, args, stat, errmsg)
            import
            type(ms_interp), intent(in) :: interp
            type(ms_any), intent(in) :: args(:)
            integer, intent(inout) :: stat
            character(*), intent(inout) :: errmsg
        end subroutine
    end interface

    ! What an argument needs until the call returns.
    type :: held
        character(:, c_char), allocatable :: text
        type(c_ptr) :: loan = c_null_ptr
    end type

contains

    ! ---- Errors and text ----

    subroutine fail(err, code, message)
        type(c_error), intent(inout) :: err
        integer, intent(in) :: code
        character(*), intent(in) :: message
        integer :: n
        n = min(len_trim(message), size(err%message) - 1)
        err%code = int(code, c_int)
        err%message(:n + 1) = transfer(message(:n) // c_null_char, err%message)
    end subroutine

    subroutine report(err, stat, errmsg)
        type(c_error), intent(in) :: err
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        character(size(err%message)) :: message
        if (present(stat)) stat = err%code
        if (err%code == MS_OK) return
        message = transfer(err%message, message)
        message(index(message, c_null_char):) = ""
        if (.not. present(stat)) then
            write (error_unit, "(2a)") "moonshard: ", trim(message)
            flush (error_unit)
            stop 1, quiet=.true. ! error stop would bury the message under a backtrace
        end if
        if (present(errmsg)) errmsg = message
    end subroutine

    ! Every call starts with this, which also clears `err`.
    logical function is_open(interp, err)
        type(ms_interp), intent(in) :: interp
        type(c_error), intent(out) :: err
        err%code = MS_OK
        is_open = c_associated(interp%handle)
        if (.not. is_open) call fail(err, MS_EINVAL, "this interpreter is not open; call ms_open first")
    end function

    subroutine read_text(address, length, text)
        type(c_ptr), intent(in) :: address
        integer(c_size_t), intent(in) :: length
        character(:), allocatable, intent(out) :: text
        character(kind=c_char), pointer :: bytes(:)
        allocate (character(length) :: text)
        if (length == 0) return
        call c_f_pointer(address, bytes, [length])
        text(:) = transfer(bytes, text)
    end subroutine

    ! Through Fortran's units, so that a script's lines keep their order among the program's.
    subroutine write_text(user, is_notice, address, length) bind(c, name="")
        type(c_ptr), value :: user, address
        logical(c_bool), value :: is_notice
        integer(c_size_t), value :: length
        character(:), allocatable :: text
        integer :: unit, first, line
        if (c_associated(user)) continue
        unit = merge(error_unit, output_unit, is_notice)
        call read_text(address, length, text)
        first = 1
        do
            line = index(text(first:), c_new_line)
            if (line == 0) exit
            write (unit, "(a)") text(first:first + line - 2)
            first = first + line
        end do
        if (first <= len(text)) write (unit, "(a)", advance="no") text(first:)
        flush (unit)
    end subroutine

    ! ---- Interpreters ----

    ! Without `comm`, one rank and no MPI.
    subroutine open_on_handle(interp, comm, threads, deadline, restricted, memory, gpu_memory, cuda_stream, &
                              stat, errmsg)
        type(ms_interp), intent(out) :: interp
        integer, intent(in), optional :: comm, threads, deadline
        logical, intent(in), optional :: restricted
        integer(c_size_t), intent(in), optional :: memory, gpu_memory
        type(c_ptr), intent(in), optional :: cuda_stream
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        type(c_options) :: options
        type(c_error) :: err
        options%size = c_sizeof(options)
        options%write = c_funloc(write_text)
        if (present(threads)) options%threads = int(threads, c_int)
        if (present(deadline)) options%deadline = real(deadline, c_double)
        if (present(restricted)) options%restricted = logical(restricted, c_bool)
        if (present(memory)) options%memory = memory
        if (present(gpu_memory)) options%gpu_memory = gpu_memory
        if (present(cuda_stream)) options%cuda_stream = cuda_stream
        if (present(comm)) then
            err%code = c_open_mpi(int(comm, c_int), options, interp%handle, err)
        else
            err%code = c_open(options, interp%handle, err)
        end if
        call report(err, stat, errmsg)
    end subroutine

    subroutine open_on_comm(interp, comm, threads, deadline, restricted, memory, gpu_memory, cuda_stream, stat, errmsg)
        type(ms_interp), intent(out) :: interp
        type(MPI_Comm), intent(in) :: comm
        integer, intent(in), optional :: threads, deadline
        logical, intent(in), optional :: restricted
        integer(c_size_t), intent(in), optional :: memory, gpu_memory
        type(c_ptr), intent(in), optional :: cuda_stream
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        call open_on_handle(interp, int(comm%MPI_VAL), threads, deadline, restricted, memory, gpu_memory, cuda_stream, &
                            stat, errmsg)
    end subroutine

    subroutine ms_close(interp)
        type(ms_interp), intent(inout) :: interp
        call c_close(interp%handle)
        interp%handle = c_null_ptr
    end subroutine

    recursive subroutine ms_run_string(interp, code, stat, errmsg)
        type(ms_interp), intent(in) :: interp
        character(*), intent(in) :: code
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        type(c_error) :: err
        if (is_open(interp, err)) err%code = c_run_string(interp%handle, trim(code) // c_null_char, err)
        call report(err, stat, errmsg)
    end subroutine

    recursive subroutine ms_run_script(interp, script, args, stat, errmsg)
        type(ms_interp), intent(in) :: interp
        character(*), intent(in) :: script
        character(*), intent(in), optional :: args(:)
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        type(held), allocatable, target :: words(:)
        type(c_ptr), allocatable :: argv(:)
        type(c_error) :: err
        integer :: n, i
        n = 0
        if (present(args)) n = size(args)
        allocate (words(n), argv(n))
        do i = 1, n
            words(i)%text = trim(args(i)) // c_null_char
            argv(i) = c_loc(words(i)%text)
        end do
        if (is_open(interp, err)) &
            err%code = c_run_script(interp%handle, trim(script) // c_null_char, int(n, c_int), argv, err)
        call report(err, stat, errmsg)
    end subroutine

    ! Takes this rank's `stat` and `errmsg` of a run, and gives those of `rank`, the lowest that failed by itself, or
    ! -1. Unless `complete`, the job should be aborted.
    subroutine ms_join(interp, stat, errmsg, rank, complete)
        type(ms_interp), intent(in) :: interp
        integer, intent(inout) :: stat
        character(*), intent(inout) :: errmsg
        integer, intent(out) :: rank
        logical, intent(out) :: complete
        type(c_outcome) :: outcome
        type(c_error) :: err
        outcome = c_outcome(-1, .false., .false.)
        if (is_open(interp, err)) then
            if (stat /= MS_OK) call fail(err, stat, errmsg)
            err%code = c_join(interp%handle, int(stat, c_int), outcome, err)
        end if
        rank = outcome%rank
        complete = outcome%complete
        call report(err, stat, errmsg)
    end subroutine

    ! ---- Arrays and tensors ----

    function array_real32(a) result(array) bind(c, name="")
        real(c_float), pointer, intent(in) :: a(..)
        integer(c_int), parameter :: element = FLOAT32
        include "moonshard_array.inc"
    end function

    function array_real64(a) result(array) bind(c, name="")
        real(c_double), pointer, intent(in) :: a(..)
        integer(c_int), parameter :: element = FLOAT64
        include "moonshard_array.inc"
    end function

    function array_int32(a) result(array) bind(c, name="")
        integer(c_int32_t), pointer, intent(in) :: a(..)
        integer(c_int), parameter :: element = INTEGER32
        include "moonshard_array.inc"
    end function

    function array_int64(a) result(array) bind(c, name="")
        integer(c_int64_t), pointer, intent(in) :: a(..)
        integer(c_int), parameter :: element = INTEGER64
        include "moonshard_array.inc"
    end function

    function array_bool(a) result(array) bind(c, name="")
        logical(c_bool), pointer, intent(in) :: a(..)
        integer(c_int), parameter :: element = BOOL8
        include "moonshard_array.inc"
    end function

    function described(element, bytes, extents, at) result(array)
        integer(c_int), intent(in) :: element
        integer, intent(in) :: bytes
        integer(c_int64_t), intent(in) :: extents(:)
        type(c_ptr), intent(in) :: at(0:)
        type(ms_array) :: array
        integer(c_int64_t) :: step
        integer :: n, d
        n = size(extents)
        array%problem = USABLE
        array%c%data = at(0)
        array%c%type = element
        array%c%ndim = int(n, c_int)
        do d = 1, n
            step = transfer(at(d), 0_c_intptr_t) - transfer(at(0), 0_c_intptr_t)
            if (mod(step, int(bytes, c_int64_t)) /= 0) array%problem = PACKED
            array%c%shape(n + 1 - d) = extents(d)
            array%strides(n + 1 - d) = step / bytes
        end do
    end function

    ! For an array whose address is the GPU's, as in OpenACC's host_data or OpenMP's use_device_addr.
    type(ms_array) function ms_on_gpu(array)
        type(ms_array), intent(in) :: array
        ms_on_gpu = array
        ms_on_gpu%c%on_gpu = .true.
    end function

    ! `select type` cannot name a type with BIND(C), so an ms_array is known by its size and its tag.
    logical function is_array(value, array)
        class(*), intent(in), target :: value
        type(ms_array), intent(out) :: array
        type(ms_array), pointer :: same
        is_array = storage_size(value) == storage_size(array)
        if (.not. is_array) return
        call c_f_pointer(address_of(value), same)
        array = same
        is_array = array%tag == ARRAY_TAG
    end function

    type(c_ptr) function address_of(value)
        type(*), intent(in), target :: value
        address_of = c_loc(value)
    end function

    ! `c` points into `array`.
    logical function is_usable(array, c, err)
        type(ms_array), intent(in), target :: array
        type(c_array), intent(out) :: c
        type(c_error), intent(inout) :: err
        c = array%c
        c%strides = c_loc(array%strides)
        is_usable = array%problem == USABLE
        if (.not. is_usable) call fail(err, MS_EINVAL, "cannot use this array: " // PROBLEMS(array%problem))
    end function

    logical function is_tensor(tensor, err)
        type(ms_tensor), intent(in) :: tensor
        type(c_error), intent(inout) :: err
        is_tensor = c_associated(tensor%handle)
        if (.not. is_tensor) &
            call fail(err, MS_EINVAL, "this ms_tensor is empty: it was never set, or was taken back or released")
    end function

    ! The array must stay where it is until ms_take_back or ms_close. The tensor follows its values.
    subroutine ms_lend(interp, array, tensor, stat, errmsg)
        type(ms_interp), intent(in) :: interp
        type(ms_array), intent(in), target :: array
        type(ms_tensor), intent(out) :: tensor
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        type(c_array) :: c
        type(c_error) :: err
        if (is_open(interp, err)) then
            if (is_usable(array, c, err)) err%code = c_lend(interp%handle, c, tensor%handle, err)
        end if
        call report(err, stat, errmsg)
    end subroutine

    subroutine ms_take_back(tensor)
        type(ms_tensor), intent(inout) :: tensor
        call c_take_back(tensor%handle)
        tensor%handle = c_null_ptr
    end subroutine

    ! The caller releases the tensor.
    subroutine ms_copy_in(interp, array, tensor, stat, errmsg)
        type(ms_interp), intent(in) :: interp
        type(ms_array), intent(in), target :: array
        type(ms_tensor), intent(out) :: tensor
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        type(c_array) :: c
        type(c_error) :: err
        if (is_open(interp, err)) then
            if (is_usable(array, c, err)) err%code = c_copy_in(interp%handle, c, tensor%handle, err)
        end if
        call report(err, stat, errmsg)
    end subroutine

    subroutine copy_out(interp, tensor, array, err)
        type(ms_interp), intent(in) :: interp
        type(ms_tensor), intent(in) :: tensor
        type(ms_array), intent(in), target :: array
        type(c_error), intent(inout) :: err
        type(c_array) :: c
        character(512) :: message
        if (.not. is_tensor(tensor, err)) return
        if (.not. is_usable(array, c, err)) return
        err%code = c_copy_out(interp%handle, tensor%handle, c, err)
        if (err%code /= MS_ESHAPE) return
        write (message, "(a, *(i0, :, ', '))") &
            "the array must have the tensor's shape, which in Fortran's order is (", ms_shape(tensor)
        write (message(len_trim(message) + 1:), "(a, *(i0, :, ', '))") "), not (", c%shape(c%ndim:1:-1)
        call fail(err, MS_ESHAPE, trim(message) // ")")
    end subroutine

    subroutine ms_copy_out(interp, tensor, array, stat, errmsg)
        type(ms_interp), intent(in) :: interp
        type(ms_tensor), intent(in) :: tensor
        type(ms_array), intent(in) :: array
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        type(c_error) :: err
        if (is_open(interp, err)) call copy_out(interp, tensor, array, err)
        call report(err, stat, errmsg)
    end subroutine

    ! In Fortran's order. It has no extents for an empty ms_tensor, or one whose loan has ended.
    function ms_shape(tensor) result(extents)
        type(ms_tensor), intent(in) :: tensor
        integer(c_int64_t), allocatable :: extents(:)
        type(c_array) :: c
        type(c_error) :: err
        if (is_tensor(tensor, err)) err%code = c_view(tensor%handle, c, err)
        extents = c%shape(c%ndim:1:-1)
    end function

    subroutine ms_retain(tensor)
        type(ms_tensor), intent(inout) :: tensor
        if (c_associated(tensor%handle)) tensor%handle = c_retain(tensor%handle)
    end subroutine

    subroutine ms_release(tensor)
        type(ms_tensor), intent(inout) :: tensor
        call c_release(tensor%handle)
        tensor%handle = c_null_ptr
    end subroutine

    ! ---- Calls ----

    ! An array is lent, and `keep` has the loan.
    subroutine to_c(interp, value, c, keep, err)
        type(ms_interp), intent(in) :: interp
        class(*), intent(in), target :: value
        type(c_any), intent(out) :: c
        type(held), intent(inout), target :: keep
        type(c_error), intent(inout) :: err
        type(ms_array), target :: array
        type(c_array) :: c_form
        if (is_array(value, array)) then
            if (is_usable(array, c_form, err)) err%code = c_lend(interp%handle, c_form, keep%loan, err)
            c = c_any(MS_IS_TENSOR, tensor=keep%loan)
            return
        end if
        select type (value)
        type is (logical)
            c = c_any(MS_IS_BOOLEAN, boolean=logical(value, c_bool))
        type is (integer(c_int32_t))
            c = c_any(MS_IS_INTEGER, integer=int(value, c_int64_t))
        type is (integer(c_int64_t))
            c = c_any(MS_IS_INTEGER, integer=value)
        type is (real(c_float))
            c = c_any(MS_IS_NUMBER, number=real(value, c_double))
        type is (real(c_double))
            c = c_any(MS_IS_NUMBER, number=value)
        type is (character(*))
            call hold_text(trim(value))
        type is (ms_tensor)
            if (is_tensor(value, err)) c = c_any(MS_IS_TENSOR, tensor=value%handle)
        type is (ms_any)
            c = c_any(int(value%kind, c_int), logical(value%boolean, c_bool), value%integer, value%number, &
                      tensor=value%tensor%handle)
            if (value%kind == MS_IS_TEXT .and. allocated(value%text)) call hold_text(value%text)
        class default
            call fail(err, MS_EDTYPE, "a value for Lua must be a logical, an integer or real of 32 or 64 bits, " &
                      // "a string, an ms_array, an ms_tensor or an ms_any")
        end select
    contains
        subroutine hold_text(text)
            character(*), intent(in) :: text
            keep%text = text // c_null_char
            c%kind = MS_IS_TEXT
            c%text = c_loc(keep%text)
            c%length = len(text, c_size_t)
        end subroutine
    end subroutine

    impure elemental subroutine from_c(c, value)
        type(c_any), intent(in) :: c
        type(ms_any), intent(out) :: value
        value%kind = c%kind
        value%boolean = c%boolean
        value%integer = c%integer
        value%number = c%number
        value%tensor%handle = c%tensor
        if (c%kind == MS_IS_TEXT) call read_text(c%text, c%length, value%text)
    end subroutine

    subroutine wrong_result(name, c, wanted, err)
        character(*), intent(in) :: name, wanted
        type(c_any), intent(in) :: c
        type(c_error), intent(inout) :: err
        character(10), parameter :: kinds(0:5) = &
            [character(10) :: "nil", "a boolean", "an integer", "a float", "a string", "a tensor"]
        call fail(err, MS_EDTYPE, trim(name) // ": its result is " // trim(kinds(c%kind)) // ", not " // wanted)
    end subroutine

    subroutine store(name, c, result, err)
        character(*), intent(in) :: name
        type(c_any), intent(in) :: c
        class(*), intent(inout) :: result
        type(c_error), intent(inout) :: err
        logical :: is_number
        is_number = c%kind == MS_IS_NUMBER .or. c%kind == MS_IS_INTEGER
        select type (result)
        type is (logical)
            if (fits(c%kind == MS_IS_BOOLEAN, "a boolean")) result = c%boolean
        type is (integer(c_int32_t))
            if (fits(c%kind == MS_IS_INTEGER .and. abs(c%number) <= huge(result), "an integer of 32 bits")) &
                result = int(c%integer, c_int32_t)
        type is (integer(c_int64_t))
            if (fits(c%kind == MS_IS_INTEGER, "an integer")) result = c%integer
        type is (real(c_float))
            if (fits(is_number, "a number")) result = real(c%number, c_float)
        type is (real(c_double))
            if (fits(is_number, "a number")) result = c%number
        type is (ms_any)
            call from_c(c, result)
        class default
            call fail(err, MS_EDTYPE, "`result` must be a logical, an integer or real of 32 or 64 bits, or an ms_any")
        end select
    contains
        logical function fits(condition, wanted)
            logical, intent(in) :: condition
            character(*), intent(in) :: wanted
            fits = condition
            if (.not. fits) call wrong_result(name, c, wanted, err)
        end function
    end subroutine

    ! `name` is as in C: "train", "trainer:save" or "trainer:step{x, y} -> loss". An ms_array among the arguments is
    ! lent until the call returns. One result goes to the scalar `result` or the array `into`, and several to `results`.
    recursive subroutine ms_call(interp, name, a1, a2, a3, a4, a5, a6, a7, a8, result, into, results, stat, errmsg)
        type(ms_interp), intent(in) :: interp
        character(*), intent(in) :: name
        class(*), intent(in), optional :: a1, a2, a3, a4, a5, a6, a7, a8
        class(*), intent(inout), optional :: result
        type(ms_array), intent(in), optional :: into
        type(ms_any), intent(inout), optional :: results(:)
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        type(c_any) :: args(8)
        type(c_any), allocatable :: got(:)
        type(held), target :: kept(8)
        type(c_error) :: err
        integer :: n_args, n_results, i
        n_args = 0
        n_results = count([present(result), present(into), present(results)])
        if (is_open(interp, err) .and. n_results > 1) &
            call fail(err, MS_EINVAL, trim(name) // ": give only one of `result`, `into` and `results`")
        if (present(results)) n_results = size(results)
        allocate (got(n_results))
        if (present(a1)) call pass(1, a1)
        if (present(a2)) call pass(2, a2)
        if (present(a3)) call pass(3, a3)
        if (present(a4)) call pass(4, a4)
        if (present(a5)) call pass(5, a5)
        if (present(a6)) call pass(6, a6)
        if (present(a7)) call pass(7, a7)
        if (present(a8)) call pass(8, a8)
        if (err%code == MS_OK) err%code = c_call(interp%handle, trim(name) // c_null_char, args, int(n_args, c_int), &
                                                 got, int(n_results, c_int), err)
        if (err%code == MS_OK) call deliver()
        do i = 1, n_args
            call c_take_back(kept(i)%loan)
        end do
        call report(err, stat, errmsg)
    contains
        subroutine pass(place, value)
            integer, intent(in) :: place
            class(*), intent(in) :: value
            n_args = place
            if (err%code == MS_OK) call to_c(interp, value, args(place), kept(place), err)
        end subroutine

        subroutine deliver()
            if (present(results)) call from_c(got, results)
            if (present(result)) call store(name, got(1), result, err)
            if (.not. present(into)) return
            if (got(1)%kind == MS_IS_TENSOR) then
                call copy_out(interp, ms_tensor(got(1)%tensor), into, err)
            else
                call wrong_result(name, got(1), "a tensor", err)
            end if
        end subroutine
    end subroutine

    recursive integer(c_int) function call_host(handle, user, args, n_args, err) bind(c, name="") result(status)
        type(c_ptr), value :: handle
        type(c_funptr), value :: user
        integer(c_int), value :: n_args
        type(c_any), intent(in) :: args(n_args)
        type(c_error), intent(inout) :: err
        procedure(ms_callback), pointer :: callback
        type(ms_any), allocatable :: values(:)
        character(size(err%message)) :: errmsg
        integer :: stat
        allocate (values(n_args))
        call from_c(args, values)
        call c_f_procpointer(user, callback)
        stat = MS_OK
        errmsg = "it failed"
        call callback(ms_interp(handle), values, stat, errmsg)
        if (stat < MS_OK .or. stat > MS_ELUA) stat = MS_EINVAL ! such as an iostat
        if (stat /= MS_OK) call fail(err, stat, errmsg)
        status = int(stat, c_int)
    end function

    ! `callback` must outlive the interpreter, as a module's procedure does.
    subroutine ms_register(interp, name, callback, stat, errmsg)
        type(ms_interp), intent(in) :: interp
        character(*), intent(in) :: name
        procedure(ms_callback) :: callback
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        type(c_error) :: err
        if (is_open(interp, err)) err%code = c_register(interp%handle, trim(name) // c_null_char, &
                                                        c_funloc(call_host), c_funloc(callback), err)
        call report(err, stat, errmsg)
    end subroutine

    ! Adds a result to those of the callback that is running. An array is copied, so it may be a local.
    recursive subroutine ms_return(interp, value, stat, errmsg)
        type(ms_interp), intent(in) :: interp
        class(*), intent(in), target :: value
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        type(c_any) :: c
        type(ms_array), target :: array
        type(c_array) :: c_form
        type(c_ptr) :: copy
        type(held), target :: keep
        type(c_error) :: err
        copy = c_null_ptr
        if (is_open(interp, err)) then
            if (is_array(value, array)) then
                if (is_usable(array, c_form, err)) err%code = c_copy_in(interp%handle, c_form, copy, err)
                c = c_any(MS_IS_TENSOR, tensor=copy)
            else
                call to_c(interp, value, c, keep, err)
            end if
        end if
        if (err%code == MS_OK) err%code = c_return(interp%handle, c, err)
        call c_release(copy)
        call report(err, stat, errmsg)
    end subroutine
end module
