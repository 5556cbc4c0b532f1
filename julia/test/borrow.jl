@testset "borrow" begin
    @testset "axes are reversed" begin
        pyrun("t = torch.arange(24.0).reshape(2, 3, 4)")
        h = borrow_python("t")
        @test h isa TensorHandle{Float32, 3}
        @test size(h) == (4, 3, 2)
        @test h[4, 2, 1] == pyvalue("t[0, 1, 3].item()") == 7
        release!(h)
    end

    @testset "no copy of $code" for code in (
            "torch.arange(12).reshape(3, 4)[:, ::2]",
            "torch.arange(24).reshape(2, 3, 4).permute(2, 0, 1)",
            "torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)",
            "torch.arange(3).expand(4, 3)",
            "numpy.arange(12).reshape(3, 4)[::-1, 1::2]",
            "numpy.asfortranarray(numpy.arange(6.0).reshape(2, 3))",
        )
        pyrun("t = $code")
        h = borrow_python("t")
        @test h isa StridedHandle
        @test h == listed("t")
        h[2] = 77
        @test listed("t")[2] == 77
        pyrun("t[(0,) * t.ndim] = 55")
        @test h[1] == 55
        release!(h)
    end

    @testset "lazy $code" for code in (
            "torch.tensor([1 + 2j, 3 - 4j]).conj()",
            "torch.tensor([1 + 2j, 3 - 4j]).conj().imag",
            "torch._efficientzerotensor(3)",
        )
        h = borrow_python(code)
        @test h == listed("($code).clone()")
        @test_throws ReadOnlyError h[1] = 0
        release!(h)
    end

    @testset "rank 0, there and back" begin
        pyrun("w = torch.ones(3, requires_grad=True); x = torch.full((3,), 2.0)")
        pyrun("saved = weakref.ref(x); loss = (w * x).sum(); del x")
        h = borrow_python("loss")
        @test !pyvalue("saved() is None")
        pyrun("del loss")
        @test pyvalue("saved() is None")
        @test (ndims(h), h[]) == (0, 6)
        @scope begin
            pybind("back", lend(h))
            scalar = borrow_python("numpy.array(2.5)")
            @test (ndims(scalar), scalar[]) == (0, 2.5)
            pybind("array", lend(scalar; to = :numpy))
        end
        @test pyvalue("(back.ndim, back.item(), array.ndim, array.item())") ==
            (0, 6, 0, 2.5)
        release!(h)
        pyrun("del back, array")
    end

    @testset "$name" for (name, T) in (
            "bool" => Bool,
            "int8" => Int8,
            "int16" => Int16,
            "int32" => Int32,
            "int64" => Int64,
            "uint8" => UInt8,
            "uint16" => UInt16,
            "uint32" => UInt32,
            "uint64" => UInt64,
            "float16" => Float16,
            "float32" => Float32,
            "float64" => Float64,
            "complex32" => ComplexF16,
            "complex64" => ComplexF32,
            "complex128" => ComplexF64,
        )
        @scope begin
            values = rand(Xoshiro(1), T, 5)
            pybind("t", lend(values))
            @test pyvalue("str(t.dtype)") == "torch.$name"
            @test listed("t") == values
            h = borrow_python("t.clone()")
            @test eltype(h) == T
            @test h == values
            pyrun("del t")
        end
    end

    @testset "$name is refused by name" for (name, code) in (
            "sparse_coo" => "torch.eye(2).to_sparse()",
            "sparse_csr" => "torch.eye(2).to_sparse_csr()",
            "mkldnn" => "torch.eye(2).to_mkldnn()",
            "quantized" => "torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)",
            "meta" => "torch.ones(2, device='meta')",
            "float8" => "torch.ones(2).to(torch.float8_e4m3fn)",
            "float8" => "torch.from_numpy(numpy.ones(2, 'u1')).view(torch.float8_e5m2)",
            "nested" => "torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])",
            "FakeTensor" => "torch._subclasses.FakeTensorMode().from_tensor(torch.ones(2))",
            "using BFloat16s" => "torch.ones(2, dtype=torch.bfloat16)",
            "object" => "numpy.array([None])",
            "misaligned" => "numpy.frombuffer(bytearray(9), 'f4', offset=1)",
            "Python list" => "[1, 2]",
        )
        @test_throws ["ExchangeError", name] borrow_python(code)
    end

    @testset "a tensor that outgrew its storage" begin
        pyrun("t = torch.ones(8)[4:]; t.untyped_storage().resize_(8)")
        @test_throws r"(outside its|out of bounds for) storage" borrow_python("t")
    end

    @testset "read-only memory" begin
        path, io = mktemp()
        write(io, Float64[1, 2, 3, 4])
        close(io)
        pybind("path", path)
        pyrun(
            "locked = numpy.arange(1.0, 5.0).reshape(2, 2); locked.flags.writeable = False",
        )
        @scope for code in ("locked", "numpy.memmap(path, 'f8', 'r', shape=(2, 2))")
            h = borrow_python(code)
            @test_throws ReadOnlyError h[1] = 0
            @test_throws ReadOnlyError h .= 0
            @test_throws ReadOnlyError fill!(view(h, :, 1), 0)
            @test_throws ReadOnlyError copyto!(h, zeros(2, 2))
            @test_throws ReadOnlyError mul!(h, ones(2, 2), ones(2, 2))
            @test_throws ReadOnlyError BLAS.scal!(0.0, h)
            @test h == [1 3; 2 4]
            @test h * h == [7 15; 10 22]
        end
    end

    @testset "a parameter, None and a string" begin
        pyrun("p = torch.nn.Parameter(torch.ones(2))")
        @scope borrow_python("p") .= 3
        @test pyvalue("p.requires_grad and p.tolist() == [3, 3]")
        @test_throws ["None", "backward"] borrow_python("p.grad")
        @test_throws r"cannot borrow a (Julia String|Python str)" borrow_python("'text'")
        @test_throws "use `lend`" borrow([1, 2])
    end

    @testset "__dlpack__, versioned: $versioned" for versioned in (true, false)
        producer = fixtures.Producer((2,); versioned, byte_offset = 8)
        h = borrow(producer)
        @test h == [2, 3]
        @test (producer.exported, producer.deleted) == (1, 0)
        release!(h)
        @test producer.deleted == 1
    end

    @testset "a producer's own copy is read-only" begin
        @scope @test_throws ReadOnlyError borrow(fixtures.Producer(flags = 2))[1] = 0
    end

    @testset "malformed: $cause" for (cause, options) in (
            "negative length" => (; shape = (2, -3)),
            "overflow" => (; shape = (2^40, 2^40)),
            "type code 99" => (; code = 99),
            "float32 x 4" => (; lanes = 4),
            "CUDA" => (; device_type = 2),
            "DLPack type 99" => (; device_type = 99),
            "overflow" => (; strides = pyvalue("(ctypes.c_int64 * 2)(2**62, 1)")),
            "misaligned" => (; byte_offset = 1),
            "rank -1" => (; ndim = -1),
            "major version 2" => (; major = 2),
            "null data" => (; data = nothing),
            "rank 65" => (; ndim = 65),
        )
        producer = fixtures.Producer(; options...)
        @test_throws ["ExchangeError", cause] borrow(producer)
        @test (producer.exported, producer.deleted) == (1, 1)
    end

    @testset "a __dlpack__ that raises, or gives something else" begin
        producer(body) = pyvalue(
            "type('Odd', (), {'__dlpack__': lambda self, **_: $body})()",
        )
        @scope begin
            @test_throws ["PythonError", "ZeroDivisionError"] borrow(producer("1 / 0"))
            @test_throws "not a capsule" borrow(producer("7"))
        end
    end

    @testset "a refused tensor is not held" begin
        for code in (
                "torch.ones(2).to_sparse()",
                "torch.nested.nested_tensor([torch.ones(2)])",
                "torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)",
                "torch.ones(2).to(torch.float8_e5m2)",
            )
            before = fixtures.count_watched()
            @scope begin
                tensor = pyvalue(code)
                fixtures.watch(tensor)
                @test_throws ExchangeError borrow(tensor)
                nothing
            end
            @test fixtures.count_watched() == before
        end
    end

    @testset "rank 64 is the most" begin
        @test @scope ndims(borrow(lend(ones(ntuple(Returns(1), 64))))) == 64
        @test_throws "more than 64" lend(ones(ntuple(Returns(1), 65)))
    end

    @testset "a spent capsule" begin
        @scope begin
            capsule = fixtures.Producer().__dlpack__()
            @test size(borrow(capsule)) == (3, 2)
            @test_throws "consumed once" borrow(capsule)
        end
    end
end
